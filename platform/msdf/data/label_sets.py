"""The label column as sets of labels: lists, or cells with a separator."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from msdf.config.schema import DataConfig
from msdf.data.columns import are_scores, is_number
from msdf.data.labels import find_names, label_rows, sort_labels
from msdf.data.rows import MISSING, Rows, clean_label
from msdf.data.table import MAX_CLASSES, excerpt, listing, names_in
from msdf.errors import UserError
from msdf.tasks.task import Targets

_SURE, _LIKELY = ",;|，；、", "#"
_SPACED = re.compile(r"(\s*(?:[0-9.]+|True|False)(?!\S))+\s*")  # as NumPy writes numbers
_FLAGS = {"0": False, "0.": False, "false": False, "1": True, "1.": True, "true": True}
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,][^,]*)""")


def _listed(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy writes it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    inner = cell[1:-1]
    try:
        return [str(item) for item in json.loads(cell)]
    except (ValueError, RecursionError):
        return inner.split() if _SPACED.fullmatch(inner) else ["".join(each) for each in _ITEM.findall(inner)]


def _separator(cells: Collection[str], marks: str, must_stand_alone: bool) -> str | None:
    alone = set(cells)
    for mark in marks:
        parts = (
            {part.strip() for part in cell.split(mark)} for cell in cells if mark in cell and _listed(cell) is None
        )
        if any(len(each) > 1 and (each <= alone or not must_stand_alone) for each in parts):
            return mark
    return None


def _is_index(item: str) -> bool:
    return item.casefold() in _FLAGS or clean_label(item).isdecimal()


def evidence_of_sets(cells: Collection[str], config: DataConfig) -> str | None:
    if config.label_separator:
        return "what data.label_separator divides"
    if len(names_in(config.label or "")) > 1:
        return "a 0 or a 1 for each label"
    lists = {cell: items for cell in cells if len(items := _listed(cell) or ()) > 1}
    # Without quotes or whole numbers, as in [0,2.5] or [Billing, refunds], it may be a class's name.
    if several := next((cell for cell, items in lists.items() if cell[1] in "'\"" or all(map(_is_index, items))), None):
        return f"lists, such as {excerpt(several)}"
    if not all(map(is_number, cells)) and (mark := _separator(cells, _SURE, must_stand_alone=True)):
        return f"labels joined by '{mark}' that also stand alone"
    return None


def _parts(cells: Sequence[str], separator: str | None) -> list[list[str]]:
    def divided(cell: str) -> list[str]:
        listed = _listed(cell)
        return list(map(clean_label, (cell.split(separator) if separator else [cell]) if listed is None else listed))

    parts = list(map(divided, cells))
    sizes, items = {len(each) for each in parts} - {0}, {item.casefold() for each in parts for item in each}
    if len(sizes) == 1 and sizes != {1} and items <= _FLAGS.keys():  # a flag for each label
        return [[str(place) for place, flag in enumerate(each) if _FLAGS[flag.casefold()]] for each in parts]
    return [list(filter(None, each)) for each in parts]


def _given_separator(config: DataConfig) -> str | None:
    return " " if config.label_separator in ("space", "tab", "\t") else config.label_separator  # as cells are cleaned


class _Sets:
    """One file's cells, with each label named and spelt as a class would be."""

    def __init__(self, rows: Rows, separator: str | None) -> None:
        self.rows, self.parts = rows, _parts(rows.values, separator)
        distinct = list(dict.fromkeys(part for each in self.parts for part in each))
        if all(map(is_number, distinct)) and are_scores(distinct):
            raise UserError(
                f"Column '{rows.label_column}' of {rows.name} has fractions, such as {listing(distinct, 3)}, and a row "
                "either has a label or has not. Round them to 0 and 1."
            )
        if len(distinct) > MAX_CLASSES:
            raise UserError(
                f"Column '{rows.label_column}' of {rows.name} has more than the limit of {MAX_CLASSES:,} labels: "
                f"{listing(distinct, 3)}. Check data.label and data.label_separator, or leave rare labels out."
            )
        times = Counter(part for code in rows.codes[rows.codes != MISSING].tolist() for part in self.parts[code])
        codes = np.repeat(np.arange(len(distinct)), [times[part] for part in distinct] or 0)
        self.singly = replace(rows, values=distinct, codes=codes)  # as if each label of a cell were a row
        self.sets: list[set[str]] = []

    def name(self, names: Mapping[str, str], known: Collection[str], notes: list[str]) -> set[str]:
        named = dict(zip(self.singly.values, label_rows(self.singly, names, known, notes).classes, strict=True))
        self.sets = [{label for part in each if (label := named[part]) is not None} for each in self.parts]
        return set().union(*self.sets)

    def encode(self, labels: Sequence[str], names: Mapping[str, str]) -> Targets:
        """An empty cell is a row with no labels, unless the whole column is empty."""
        table, place = (
            np.zeros((len(self.sets) + 1, len(labels)), np.int8),
            {name: at for at, name in enumerate(labels)},
        )
        for code, each in enumerate(self.sets):
            table[code, [place[label] for label in each]] = 1
        values, has_labels = table[self.rows.codes], (self.rows.codes != MISSING).any()
        counts = +Counter(dict(zip(labels, values.sum(0).tolist(), strict=True)))
        return Targets(values, np.full(len(values), has_labels), counts, dict(names))


def _new_labels(sets: _Sets, found: set[str], known: Collection[str], where: str, notes: list[str]) -> list[str]:
    if len(new := sort_labels(found - set(known))) > len(found) / 2:
        raise UserError(
            f"The labels of {sets.rows.name} ({listing(new)}) do not match those of {where} ({listing(known)}). "
            "Use the same labels in both, or check data.label, data.label_separator and data.label_names."
        )
    if new:
        notes.append(f"The label {listing(new)} is in {sets.rows.name} and not in {where}: it will count as missed.")
    return new


def read_label_sets(
    files: Mapping[str, Rows], config: DataConfig, notes: list[str]
) -> tuple[list[str], str | None, dict[str, Targets]]:
    """The sorted labels of all the files, the separator, and each file's targets."""
    train, separator = files["train"], _given_separator(config)
    if not separator and not any(len(_listed(cell) or ()) > 1 for cell in train.values):
        separator = _separator(train.values, _SURE + _LIKELY, True) or _separator(train.values, _SURE + _LIKELY, False)
        notes += [f"Divided the labels at '{separator}'; set data.label_separator if that is wrong."] * bool(separator)
    sets = {split: _Sets(rows, separator) for split, rows in files.items()}
    names = find_names(sets["train"].singly, config, {}, notes)
    if not (known := sort_labels(sets["train"].name(names, (), notes))):
        raise UserError(f"No row has a label in column '{train.label_column}' of {train.name}. Check data.label.")
    labels = set(known)
    for split, each in list(sets.items())[1:]:
        labels |= set(_new_labels(each, each.name(names, known, notes), known, train.name, notes))
        if split == "test" and not each.rows.values:
            notes.append(f"{each.rows.name} has no labels: it will be predicted, and not scored.")
    ordered = sort_labels(labels)
    return ordered, separator, {split: each.encode(ordered, names) for split, each in sets.items()}


def read_known_sets(
    rows: Rows,
    config: DataConfig,
    known: Sequence[str],
    separator: str | None,
    trained_names: Mapping[str, str],
    notes: list[str],
) -> tuple[list[str], Targets]:
    """A saved model's `known` labels followed by any new ones in the file, and the file's targets."""
    sets = _Sets(rows, _given_separator(config) or separator)
    names = find_names(sets.singly, config, trained_names, notes, known)
    labels = [*known, *_new_labels(sets, sets.name(names, known, notes), known, "the model", notes)]
    return labels, sets.encode(labels, names)
