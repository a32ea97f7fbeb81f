"""From the labels in a file to classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from msdf.data.label_names import is_integer
from msdf.data.rows import MISSING, Rows
from msdf.data.wording import count, excerpt, listing
from msdf.errors import UserError

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_NOT_A_NUMBER = frozenset({"na", "n/a", "#n/a", "nan", "null", "#div/0!", "#value!", "#ref!"})
_LIST = re.compile(r"""\[\s*(['"].*['"]|[0-9]+)[,\s]+(['"].*['"]|[0-9, ]+)\s*\]""")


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

    def indices(self, labels: Sequence[str]) -> np.ndarray:
        """Each row's index into `labels`, or MISSING."""
        place: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        # The extra item is where a code of MISSING lands.
        return np.array([*(place.get(name, MISSING) for name in self.classes), MISSING], np.int64)[self.rows.codes]


def sort_labels(labels: Iterable[str]) -> list[str]:
    return sorted(labels, key=lambda label: (0, float(label), label) if _NUMBER.fullmatch(label) else (1, 0, label))


def real_values(rows: Rows) -> list[str]:
    """The file's labels, less the marks for a missing one: -1 in a ClassLabel, and NA among numbers."""
    values = [value for value in rows.values if not (rows.class_names and value == "-1")]
    others = [value for value in values if value.casefold() not in _NOT_A_NUMBER]
    return others if len(others) != 1 and all(map(_NUMBER.fullmatch, others)) else values


def own_names(rows: Rows) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(rows.class_names or ())}


def label_rows(rows: Rows, names: Mapping[str, str], known: Collection[str], notes: list[str]) -> Labelling:
    """Apply the names. Labels that differ only in case or width take a known spelling, or else the commonest."""
    real = set(real_values(rows))
    _refuse_several_labels(rows.name, real, {*known, *names})
    named = Labelling(rows, [names.get(value, value) if value in real else None for value in rows.values])
    exact = {*known, *names.values()}
    spelling: dict[str, str] = {}
    for label in (*known, *names.values(), *(label for label, _ in named.counts().most_common())):
        spelling.setdefault(_plain_form(label), label)
    classes = [name if name is None or name in exact else spelling[_plain_form(name)] for name in named.classes]
    if changed := [f"'{old}' as '{new}'" for old, new in zip(named.classes, classes, strict=True) if old != new]:
        notes.append(f"In {rows.name}, read the label {', '.join(changed[:8])}{' and more' * (len(changed) > 8)}.")
    return Labelling(rows, classes)


def unseen_labels(labelling: Labelling, known: Collection[str], names: Mapping[str, str], where: str) -> list[str]:
    """The file's labels that are not `known`. Refuses a file whose labels are plainly of another scheme."""
    counts = labelling.counts()
    unseen = sort_labels(set(counts) - set(known))
    if not unseen:
        return []
    share = sum(counts[label] for label in unseen) / counts.total()
    swapped = len(counts) == len(known)  # as many labels, but not the same ones
    raw = {name: label for label, name in names.items()}
    ours, theirs = ([raw.get(label, label) for label in labels] for labels in (known, counts))
    if all(map(is_integer, [*ours, *theirs])):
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


def check_classes(counts: Counter[str], rows: Rows) -> None:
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


def _refuse_several_labels(name: str, labels: set[str], known: set[str]) -> None:
    alone = labels | known
    for label in sorted(labels - known):
        parts = {part.strip() for part in re.split(r"[,;|，；、]", label)}
        if _LIST.fullmatch(label) or (len(parts) > 1 and parts <= alone):
            raise UserError(
                f"{name} has multi-label rows, such as {excerpt(label)}, and msdf gives each text one label. "
                "Keep one label a row, or join them with '+' to make the combination a class of its own."
            )
