"""Reads a table's selected columns: whole, for training and evaluation, or a chunk at a time, for prediction."""

import re
import unicodedata
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.data.columns import NOT_ACCEPTED, plain_word, select_texts
from msdf.data.input_file import InputFile, TextFile
from msdf.data.sources import find_source, note_unread
from msdf.data.table import (
    MAX_CLASSES,
    MAX_TEXT_CHARACTERS,
    Chunk,
    ReadOptions,
    Selection,
    Table,
    cell_text,
    clean_text,
    count,
    listing,
    string_array,
)
from msdf.errors import UserError
from msdf.marks import COLUMN_MARK, PAIR_MARK

MISSING = -1

_WHOLE_NUMBER = re.compile(r"-?[0-9]+\.0+|-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")  # as 1.0 or 1.00e+00
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")  # not the zero-width joiners, which scripts need
_SPACE, _PAIR_MARK, _COLUMN_MARK = (pa.scalar(mark, pa.large_string()) for mark in (" ", PAIR_MARK, COLUMN_MARK))


@dataclass(frozen=True)
class Rows:
    """One file's rows, with its labels not yet interpreted."""

    name: str
    texts: pa.ChunkedArray
    codes: np.ndarray  # indices into `values`, or MISSING
    values: list[str]  # the labels as the file has them
    groups: pa.ChunkedArray | None
    text_columns: list[str]
    label_column: str | None
    class_names: list[str] | None
    notes: list[str]
    splits: pa.ChunkedArray | None  # the cells of the split column
    split_column: str | None
    times: pa.ChunkedArray | None  # the cells of data.time
    places: np.ndarray  # each row's number among the file's data rows, from 1
    rejected: int  # the number of rows dropped for a Prodigy answer of reject or ignore

    def part(self, kept: np.ndarray, name: str) -> "Rows":
        """Some of the rows, as if they were a file of their own."""
        present = np.setdiff1d(self.codes[kept], [MISSING])
        return replace(
            self,
            name=name,
            texts=self.texts.filter(kept),
            codes=np.where(self.codes[kept] == MISSING, MISSING, np.searchsorted(present, self.codes[kept])),
            values=[self.values[code] for code in present],
            groups=None if self.groups is None else self.groups.filter(kept),
            splits=None,
            times=None if self.times is None else self.times.filter(kept),
            places=self.places[kept],
        )


def read_rows(table: Table, selection: Selection, are_classes: Callable[[Collection[str]], bool] = bool) -> Rows:
    """Stops at the limit on classes, if `are_classes` says so of the label cells until then."""
    texts, groups, splits, times = [], [], [], []
    codes, accepted = [np.empty(0, np.int32)], [np.empty(0, bool)]
    values: dict[str, int] = {}
    is_limited = True
    label_column = None if selection.label is None else table.columns[selection.label]
    for chunk_texts, chunk in _text_chunks(table, selection):
        kept = np.ones(len(chunk_texts), bool)
        if selection.answer is not None:
            kept[:] = [plain_word(cell) not in NOT_ACCEPTED for cell in chunk[selection.answer].to_pylist()]
            chunk_texts, chunk = chunk_texts.filter(kept), {at: cells.filter(kept) for at, cells in chunk.items()}
        texts.append(chunk_texts)
        accepted.append(kept)
        if selection.time is not None:
            times.append(pc.utf8_trim_whitespace(chunk[selection.time]))
        if selection.split is not None:
            splits.append(chunk[selection.split])
        if selection.group is not None:
            groups.append(pc.utf8_trim_whitespace(chunk[selection.group]))
        if selection.label is None:
            codes.append(np.full(len(chunk_texts), MISSING, np.int32))
            continue
        codes.append(_label_codes(chunk[selection.label], values))
        if is_limited and len(values) > MAX_CLASSES and (is_limited := are_classes(values)):
            raise UserError(
                f"Column '{label_column}' of {table.name} has more than the limit of {MAX_CLASSES:,} classes: "
                f"{listing(values, 3)}. If these are not the labels, set data.label. If they are numbers or sets of "
                "labels, set data.task to regression or multi_label; otherwise merge rare classes."
            )
    places = np.flatnonzero(np.concatenate(accepted)).astype(np.int32) + 1
    if rejected := sum(map(len, accepted)) - len(places):
        table.notes.append(
            f"Dropped {count(rejected, 'row')} of {table.name} whose 'answer' is reject or ignore, as Prodigy marks "
            "labels that were not accepted. If the answer is the class, set data.label=answer."
        )
    return Rows(
        name=table.name,
        texts=pa.chunked_array(texts, pa.large_string()),
        codes=np.concatenate(codes),
        values=list(values),
        groups=None if selection.group is None else pa.chunked_array(groups, pa.large_string()),
        text_columns=[table.columns[position] for position in selection.text],
        label_column=label_column,
        class_names=table.class_names.get(label_column or ""),
        notes=table.notes,
        splits=None if selection.split is None else pa.chunked_array(splits, pa.large_string()),
        split_column=None if selection.split is None else table.columns[selection.split],
        times=None if selection.time is None else pa.chunked_array(times, pa.large_string()),
        places=places,
        rejected=rejected,
    )


def stream_texts(
    source: object,
    options: ReadOptions,
    on_note: Callable[[str], object] = lambda note: None,
    kept: Mapping[str, deque[str]] = {},
) -> Iterator[list[str]]:
    """One text for each row of `source`, in order, empty ones too. It is a path, a table, or None for standard input.

    `on_note` is called with a sentence for each thing that was guessed or skipped. Each queue in `kept` gets the
    cells of the column that it is named after.
    """
    unread: list[str] = []
    table = find_source(source, options.config, unread).open(options)
    if not table.columns:
        return
    selection = select_texts(table, options, list(kept))
    reported = len(table.notes)
    for note in (*unread, *table.notes):
        on_note(note)
    for texts, chunk in _text_chunks(table, selection):
        for cells, position in zip(kept.values(), selection.others, strict=True):
            cells.extend(chunk[position].to_pylist())
        yield texts.to_pylist()
    for note in table.notes[reported:]:
        on_note(note)


def stream_documents(
    folder: Path, files: Sequence[Path], options: ReadOptions, on_note: Callable[[str], object]
) -> Iterator[str]:
    """One text for each of a folder's `files`."""
    on_note(f"Read each text file in {folder} as one text; name a file to predict its rows.")
    for note in note_unread(folder, files):
        on_note(note)
    for path in files:
        text = TextFile(InputFile(path), options.config.encoding, options.trained.encoding)
        for note in text.notes:
            on_note(note)
        yield text.document()


def _text_chunks(table: Table, selection: Selection) -> Iterator[tuple[pa.Array, Chunk]]:
    """Each chunk with its joined, cleaned texts. Training and prediction share this, so they see the same texts."""
    rows_before = 0
    for chunk in table.chunks(selection):
        texts, *others = [pc.utf8_trim_whitespace(chunk[position]) for position in selection.text]
        for number, other in enumerate(others, 1):
            between = _PAIR_MARK if selection.paired and number == len(others) else _SPACE
            if selection.marked:
                between = pc.if_else(pc.and_(pc.not_equal(texts, ""), pc.not_equal(other, "")), _COLUMN_MARK, _SPACE)
            texts = pc.utf8_trim_whitespace(pc.binary_join_element_wise(texts, other, between))
        texts = _cleaned(texts, table.name)
        _refuse_long_texts(texts, table.name, rows_before)
        rows_before += len(texts)
        yield texts, chunk


def clean_label(cell: str) -> str:
    label = " ".join(clean_text(_INVISIBLE.sub("", cell)).split())
    return cell_text(float(label)) if _WHOLE_NUMBER.fullmatch(label) else label


def _cleaned(texts: pa.Array, name: str) -> pa.Array:
    whole = texts.buffers()[2].to_pybytes().decode(errors="replace")
    if "\r" in whole or not unicodedata.is_normalized("NFC", whole):  # rare, so most chunks stay in Arrow
        return string_array([clean_text(text) for text in texts.to_pylist()], name)
    return texts


def _label_codes(cells: pa.Array, values: dict[str, int]) -> np.ndarray:
    encoded = cells.dictionary_encode()
    labels = map(clean_label, encoded.dictionary.to_pylist())
    codes = [values.setdefault(label, len(values)) if label else MISSING for label in labels]
    return np.array(codes, np.int32)[encoded.indices.to_numpy()]


def _refuse_long_texts(texts: pa.Array, name: str, rows_before: int) -> None:
    if texts.nbytes <= MAX_TEXT_CHARACTERS:
        return
    lengths = pc.utf8_length(texts).to_numpy()
    if lengths.max() > MAX_TEXT_CHARACTERS:
        raise UserError(
            f"{name}, data row {rows_before + lengths.argmax() + 1:,}, has a text of {lengths.max():,} characters, "
            f"over the limit of {MAX_TEXT_CHARACTERS:,}. Shorten it: a model reads only its first few hundred words."
        )
