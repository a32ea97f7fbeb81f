"""The label column as classes: their names and spellings across files, and labels that are not classes at all."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.columns import are_scores
from msdf.data.input_file import InputFile, TextFile
from msdf.data.rows import MISSING, Rows, clean_label
from msdf.data.table import count, excerpt, listing
from msdf.errors import UserError, nearest
from msdf.tasks.task import Targets

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
NOT_A_NUMBER = frozenset({"na", "n/a", "#n/a", "nan", "null", "#div/0!", "#value!", "#ref!"})
_LIST = re.compile(r"""\[\s*(['"].*['"]|[0-9]+)[,\s]+(['"].*['"]|[0-9, ]+)\s*\]""")
_MARKS = re.compile(r"[,;|，；、]|\b ?# ?\b")
_GAPS = re.compile(r"[ /]")  # which ordinary names hold too
_PHRASE = re.compile(r"(^| )(very|not|yes|no|other|and|or|&)\b|&")
_MOST_HEADER_ROWS = 3


@dataclass(frozen=True)
class Labelling:
    """One file's labels as classes."""

    rows: Rows
    classes: list[str | None]  # for each of rows.values; None where it stands for no label

    def counts(self, kept: np.ndarray | None = None) -> Counter[str]:
        codes = self.rows.codes if kept is None else self.rows.codes[kept]
        times = np.bincount(codes[codes != MISSING], minlength=len(self.classes))
        counts: Counter[str] = Counter()
        for name, number in zip(self.classes, times.tolist(), strict=True):
            if name is not None and number:
                counts[name] += number
        return counts

    def encode(self, labels: Sequence[str], names: Mapping[str, str]) -> Targets:
        """Each row's index into `labels`."""
        place: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        # The extra item is where a code of MISSING lands.
        indices = np.array([*(place.get(name, MISSING) for name in self.classes), MISSING], np.int64)[self.rows.codes]
        return Targets(indices, indices != MISSING, self.counts(), dict(names))


def read_classes(
    files: Mapping[str, Rows], config: DataConfig, notes: list[str]
) -> tuple[list[str], dict[str, Targets]]:
    """The sorted labels of all the files, and each file's targets."""
    train = files["train"]
    names = find_names(train, config, {}, notes)
    _refuse_several_labels(train, names)
    labellings = {"train": label_rows(train, names, (), notes)}
    counts = labellings["train"].counts(pc.binary_length(train.texts).to_numpy() > 0)
    if config.task is None and not names:  # whoever names the labels takes them for classes
        _doubt_classes(train, notes)
    _check_classes(counts, train)
    labels = list(counts)
    for role, rows in list(files.items())[1:]:
        # A split with names of its own may number its classes otherwise.
        its_names = _own_names(rows) if rows.class_names not in (None, train.class_names) else names
        _refuse_several_labels(rows, [*labels, *its_names])
        labelling = label_rows(rows, its_names, labels, notes)
        if rows.values == ["-1"] and "-1" not in train.values:
            labelling = Labelling(rows, [None])
        if not labelling.counts():
            if role != "test":
                raise UserError(
                    f"{rows.name} has no labels, and validation needs them. Add column '{train.label_column}'."
                )
            notes.append(
                f"{rows.name} has no labels (column '{train.label_column}'): it will be predicted, and not scored."
            )
        labels += [new for new in _note_unseen(labelling, list(counts), names, train.name, notes) if new not in labels]
        labellings[role] = labelling
    labels = sort_labels(labels)
    return labels, {role: labelling.encode(labels, names) for role, labelling in labellings.items()}


def read_known_classes(
    rows: Rows, config: DataConfig, known: Sequence[str], trained_names: Mapping[str, str], notes: list[str]
) -> tuple[list[str], Targets]:
    """A saved model's `known` labels followed by any new ones in the file, and the file's targets."""
    names = find_names(rows, config, trained_names, notes, known)
    _refuse_several_labels(rows, [*known, *names])
    labelling = label_rows(rows, names, known, notes)
    labels = [*known, *_note_unseen(labelling, known, names, "the model", notes)]
    return labels, labelling.encode(labels, names)


def find_names(
    rows: Rows, config: DataConfig, trained: Mapping[str, str], notes: list[str], known: Sequence[str] = ()
) -> dict[str, str]:
    """The name of each of the file's labels. `trained` and `known` are a saved model's names and labels."""
    values = _real_values(rows)
    if not config.label_names or not values:
        named = _own_names(rows)
        if known and not set(named.values()) & set(known):  # the model knows other names, or none
            has_names = set(values) <= set(known) and set(values) != set(trained)
            named = {} if has_names else dict(trained)
        return named
    names = _match_names(config.label_names, values, trained)
    if names and not isinstance(config.label_names, Mapping):
        notes.append(f"Named the labels in order: {listing(f'{raw} = {name}' for raw, name in names.items())}.")
    return names


def _note_unseen(
    labelling: Labelling, known: Sequence[str], names: Mapping[str, str], where: str, notes: list[str]
) -> list[str]:
    if unseen := _unseen_labels(labelling, known, names, where):
        counts = labelling.counts()
        notes.append(
            f"The label {listing(unseen)} is in {labelling.rows.name} and not in {where}: "
            f"its {count(sum(counts[label] for label in unseen), 'row')} will count as mistakes."
        )
    return unseen


def sort_labels(labels: Iterable[str]) -> list[str]:
    return sorted(labels, key=lambda label: (0, float(label), label) if _NUMBER.fullmatch(label) else (1, 0, label))


def _real_values(rows: Rows) -> list[str]:
    """The file's labels, less the marks for a missing one: -1 in a ClassLabel, and NA among numbers."""
    values = [value for value in rows.values if not (rows.class_names and value == "-1")]
    others = [value for value in values if value.casefold() not in NOT_A_NUMBER]
    return others if len(others) != 1 and all(map(_NUMBER.fullmatch, others)) else values


def _own_names(rows: Rows) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(rows.class_names or ())}


def label_rows(rows: Rows, names: Mapping[str, str], known: Collection[str], notes: list[str]) -> Labelling:
    """Apply the names. Labels that differ only in case or width take a known spelling, or else the commonest."""
    real = set(_real_values(rows))
    named = Labelling(rows, [names.get(value, value) if value in real else None for value in rows.values])
    exact = {*known, *names.values()}
    spelling: dict[str, str] = {}
    for label in (*known, *names.values(), *(label for label, _ in named.counts().most_common())):
        spelling.setdefault(_plain_form(label), label)
    classes = [name if name is None or name in exact else spelling[_plain_form(name)] for name in named.classes]
    if changed := [f"'{old}' as '{new}'" for old, new in zip(named.classes, classes, strict=True) if old != new]:
        notes.append(f"In {rows.name}, read the label {', '.join(changed[:8])}{' and more' * (len(changed) > 8)}.")
    return Labelling(rows, classes)


def _unseen_labels(labelling: Labelling, known: Collection[str], names: Mapping[str, str], where: str) -> list[str]:
    """The file's labels that are not `known`. Refuses a file whose labels are plainly of another scheme."""
    counts = labelling.counts()
    unseen = sort_labels(set(counts) - set(known))
    if not unseen:
        return []
    share = sum(counts[label] for label in unseen) / counts.total()
    swapped = len(counts) == len(known)  # as many labels, but not the same ones
    raw = {name: label for label, name in names.items()}
    ours, theirs = ([raw.get(label, label) for label in labels] for labels in (known, counts))
    if all(map(_is_integer, [*ours, *theirs])):
        low, high = (bound(map(int, theirs)) - bound(map(int, ours)) for bound in (min, max))
        mismatched = swapped or (low == high != 0)
    else:
        mismatched = swapped and share >= 0.25
    if mismatched or share > 0.5:
        raise UserError(
            f"The labels of {labelling.rows.name} ({listing(sort_labels(theirs))}) do not match those of {where} "
            f"({listing(sort_labels(ours))}). Use the same labels in both, or check data.label and data.label_names."
        )
    return unseen


def _check_classes(counts: Counter[str], rows: Rows) -> None:
    """Refuse training rows from which no classifier can be learnt."""
    column = f"column '{rows.label_column}' of {rows.name}"
    if not counts:
        raise UserError(f"No row has both a text and a label in {column}. Check data.text and data.label.")
    if len(counts) == 1:
        raise UserError(
            f"There is only one class, {listing(counts)}, in {column}, and a classifier needs two. "
            "Add rows of another class, or set data.label to another column."
        )
    if counts.total() >= 20 and sum(times == 1 for times in counts.values()) > counts.total() / 2:
        raise UserError(
            f"Most rows have a label of their own in {column}: {count(len(counts), 'label')} for "
            f"{count(counts.total(), 'row')}, such as {listing(list(counts)[:3])}. Set data.label to the classes."
        )


def _plain_form(label: str) -> str:
    label = unicodedata.normalize("NFKC", label)
    return label.casefold() if len(label) > 1 else label  # 'a' and 'A' may well be two codes


def _refuse_several_labels(rows: Rows, known: Collection[str]) -> None:
    alone = {*_real_values(rows), *known}
    for label in sorted(alone - set(known)):
        parts = {part.strip() for part in re.split(r"[,;|，；、]", label)}
        if _LIST.fullmatch(label) or (len(parts) > 1 and parts <= alone):
            raise UserError(
                f"{rows.name} has multi-label rows, such as {excerpt(label)}, and classification gives each text one "
                "label. Train with data.task=multi_label, or join them with '+' to make the combination a class."
            )


def _is_integer(label: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]+", label) is not None


def _match_names(
    setting: list[str] | Mapping[str, str] | str, labels: Collection[str], trained: Mapping[str, str]
) -> dict[str, str]:
    """`trained` is a model's own map, which settles what a file with only some of the classes leaves open."""
    if isinstance(setting, Mapping):
        given = {clean_label(label): clean_label(name) for label, name in setting.items()}
        if not {*given, *given.values()} & set(labels):
            raise UserError(
                f"data.label_names names {listing(given)}, but the labels are {listing(labels)}. Name those."
            )
        return given
    names = [clean_label(name) for name in (_read_names(setting) if isinstance(setting, str) else setting)]
    if len(set(names)) < len(names) or not all(names):
        raise UserError(f"data.label_names has an empty or repeated name: {listing(names)}. Give each class its own.")
    if not all(map(_is_integer, labels)):
        if {label.casefold() for label in labels} & {name.casefold() for name in names}:
            return {}  # the file has the names already
        raise UserError(
            f"A list of data.label_names is for labels that are numbers, and these are {listing(labels)}. "
            "Remove it, or give a map: data.label_names={label: name, ...}."
        )
    ordered = sorted(labels, key=int)
    if len(ordered) == len(names):
        return dict(zip(ordered, names, strict=True))
    if list(trained.values()) == names and set(labels) <= set(trained):
        return dict(trained)
    starts = [start for start in (0, 1) if all(start <= int(label) < start + len(names) for label in labels)]
    if len(starts) != 1:
        raise UserError(
            f"data.label_names has {count(len(names), 'name')} for the {count(len(ordered), 'label')} "
            f"{listing(ordered)}. Give one name a label, in order, or a map: data.label_names={{label: name, ...}}."
        )
    spelled = {int(label): label for label in labels}
    return {spelled.get(number, str(number)): name for number, name in enumerate(names, starts[0])}


def _read_names(setting: str) -> list[str]:
    path = Path(setting)
    if not path.is_file():
        hint = nearest(path.name, (entry.name for entry in path.parent.glob("*")))
        raise UserError(f"data.label_names: no such file: {setting}.{hint} A list is written [first,second].")
    text = TextFile(InputFile(path))
    return [line for line in text.lines() if line.strip()]


def _doubt_classes(rows: Rows, notes: list[str]) -> None:
    labels = _real_values(rows)
    column = f"Column '{rows.label_column}' of {rows.name}"
    way_out = "set data.task=classification to make each different value a class."
    if are_scores(labels):
        words = [label for label in labels if not _NUMBER.fullmatch(label.replace(",", "."))]
        doubt = f"but also {listing(words, 3)}" if words else "which could also be codes"
        raise UserError(
            f"{column} holds decimal scores, such as {listing(sort_labels(labels), 4)}, {doubt}. "
            f"Set data.task=regression, set data.label to another column, or {way_out}"
        )
    if joined := _joined_tags(labels, _MARKS) or _joined_tags(labels, _GAPS):
        raise UserError(
            f"{column} seems to have multi-label rows, such as {excerpt(joined)}. "
            f"Set data.task=multi_label with data.label_separator, or {way_out}"
        )
    alone = np.bincount(rows.codes[rows.codes != MISSING], minlength=len(rows.values)) == 1
    first = [at for at, code in enumerate(rows.codes[:_MOST_HEADER_ROWS]) if code != MISSING and alone[code]]
    if first and len(first) == alone.sum() < len(alone):
        notes.append(
            f"Only data row {' and '.join(str(at + 1) for at in first)} of {rows.name} has the label "
            f"{listing(rows.values[rows.codes[at]] for at in first)}. If such a row is part of the header, delete it."
        )


def _joined_tags(labels: Collection[str], separator: re.Pattern[str]) -> str | None:
    """A label whose parts behave as tags do: they also stand alone, or change places."""
    alone = {label.casefold() for label in labels}
    pieces = {label: [part.strip() for part in separator.split(label.casefold()) if part.strip()] for label in labels}
    joined = {label: parts for label, parts in pieces.items() if len(set(parts)) > 1}
    tags = {label: parts for label, parts in joined.items() if not _PHRASE.search(label.casefold())}
    anchored = [label for label, parts in tags.items() if alone & set(parts)]
    later = {part for parts in tags.values() for part in parts[1:]}
    moving = [label for label, parts in tags.items() if parts[0] in later]
    if separator is _MARKS:  # 'sport|golf' beside 'sport|judo' is a path, and does neither
        return next(iter(anchored + moving), None)
    if moving and len(tags) >= len({part for parts in tags.values() for part in parts}):
        return moving[0]  # a few words in many combinations
    if len(anchored) < len(joined):  # some are names of several words, so all may be
        return None
    # A word before other labels is likely their adjective, as in 'mostly true'. One after them is a tag.
    endings = Counter(parts[-1] for parts in tags.values() if parts[0] in alone)
    return next((label for label, parts in tags.items() if set(parts) <= alone or endings[parts[-1]] > 1), None)
