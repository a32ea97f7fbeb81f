"""JSON and JSON Lines as a table, whichever way the records are wrapped."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa

from msdf.data.columns import name_key, split_role
from msdf.data.grid import Grid, find_header
from msdf.data.input_file import TextFile
from msdf.data.table import (
    CHUNK_ROWS,
    SAMPLE_ROWS,
    Chunk,
    ReadOptions,
    Selection,
    Table,
    cell_text,
    count,
    excerpt,
    listing,
    string_array,
)
from msdf.errors import UserError

_MAX_JSON_DEPTH = 200
_cached_name_key = lru_cache(maxsize=4096)(name_key)
_ARRAY_A_LINE = re.compile(r"\ufeff?\s*\[[^\[{\n].*\]\s*\n\s*\[")
_BLOCK_CHARACTERS = 1 << 18
_LONGEST_TOKEN = 16  # an error this close to the buffer's end may only be a token that is cut short
_SPACE = re.compile(r"[\s\ufeff]*")
# Numbers keep their spelling, as they do in CSV.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def read_json(text: TextFile, options: ReadOptions) -> Table:
    values = _json_values(text)
    first = list(islice(values, SAMPLE_ROWS))
    if (
        len(first) == 1
        and isinstance(first[0], dict)
        and (inner := _unwrapped(first[0], text.name, options, text.notes)) is not None
    ):
        first, values = inner[:SAMPLE_ROWS], iter(inner[SAMPLE_ROWS:])
    if first and isinstance(first[0], dict):
        return _record_table(text, first, chain(first, values), options)
    rows = [_row(value) for value in first]
    header_index = find_header(rows, options) if first and isinstance(first[0], list) else None
    return Grid(text.name, rows, header_index, None).table(chain(rows, map(_row, values)), text.notes)


def _json_values(text: TextFile) -> Iterator[Any]:
    """The items of a top-level array, or else the top-level values."""
    arrays_are_rows = text.starts_with(_ARRAY_A_LINE)
    with text.open() as stream:
        scanner = _JsonScanner(stream, text.name)
        while scanner.peek():
            if arrays_are_rows or not scanner.skip("["):
                yield scanner.value()
                continue
            while not scanner.skip("]"):
                yield scanner.value()
                if not scanner.skip(",") and scanner.peek() != "]":
                    raise scanner.error("Expecting ',' or ']'")


class _JsonScanner:
    """Decodes one value at a time from a stream. The standard library reads only whole documents."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if not (cut_short and self._read_more()):
                    raise self.error(error.msg, error.pos) from None
            else:
                if end - self._at > 2 * _MAX_JSON_DEPTH and _depth(value) > _MAX_JSON_DEPTH:
                    raise self._too_deep()
                if end < len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                    self._at = end
                    return value

    def error(self, problem: str, at: int | None = None) -> UserError:
        return UserError(f"{self._place(at)}, is not valid JSON ({problem}). Correct it there or just above.")

    def _too_deep(self) -> UserError:
        return UserError(f"{self._place()}, is nested deeper than the limit of {_MAX_JSON_DEPTH} levels. Flatten it.")

    def _place(self, at: int | None = None) -> str:
        line = self._lines_before + self._buffer.count("\n", 0, self._at if at is None else at) + 1
        return f"{self._name}, line {line:,}"

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one large value linear in its size.
        block = self._text.read(max(_BLOCK_CHARACTERS, len(self._buffer) - self._at))
        if block:
            self._lines_before += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, list | dict)]:
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _row(value: Any) -> list[str]:
    return [cell_text(cell) for cell in value] if isinstance(value, list) else [cell_text(value)]


def _unwrapped(document: dict[str, Any], name: str, options: ReadOptions, notes: list[str]) -> list[Any] | None:
    """The records inside a file that is one object, or None if that object is itself the only record."""
    if isinstance(document.get("text"), str):
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), _row(row), strict=False)) for row in document["data"]]
    if "train" in map(split_role, document) and all(isinstance(rows, list) for rows in document.values()):
        rows = list(chain(*document.values()))
        if all(isinstance(row, list | dict) for row in rows):
            splits = _splits_to_read(list(document), name, options, notes)
            return [_as_record(row) | {"split": split} for split in splits for row in document[split]]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise UserError(f"{name} holds several lists of records, {listing(lists)}. Save each in a file of its own.")
    if lists:
        return list(document[lists[0]])
    columns = list(document.values())
    if columns and all(isinstance(cells, list) for cells in columns):
        if len(set(map(len, columns))) > 1:
            raise UserError(f"The lists {listing(document)} in {name} differ in length. Give each one item a row.")
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if columns and all(isinstance(cells, dict) for cells in columns):
        if not all(index.isdigit() for index in columns[0]):
            return columns  # records by id
        return [{key: cells.get(index) for key, cells in document.items()} for index in columns[0]]  # as pandas writes
    return None


def _splits_to_read(keys: list[str], name: str, options: ReadOptions, notes: list[str]) -> list[str]:
    """All for training, and the test split for a saved model."""
    if not options.text_columns:
        return sorted(keys, key=lambda key: split_role(key) is None)  # the sample must show a known one
    if not (options.labels and (tests := [key for key in keys if split_role(key) == "test"])):
        raise UserError(f"{name} holds the splits {listing(keys)}. Give it as data.train, or save one by itself.")
    notes.append(f"Read only {listing(tests)} of {name}.")
    return tests


def _as_record(row: list[Any] | dict[str, Any]) -> dict[str, Any]:
    return row if isinstance(row, dict) else {str(position): cell for position, cell in enumerate(row)}


def _are_label_studios(annotations: Any) -> bool:
    def are_objects(items: Any) -> bool:
        return isinstance(items, list) and all(isinstance(item, dict) for item in items)

    return are_objects(annotations) and all(are_objects(each.get("result")) for each in annotations)


def _annotated(records: Iterator[Any], name: str, notes: list[str]) -> Iterator[Any]:
    """Without Label Studio's unfinished tasks, which would pass for rows that have no label."""
    skipped = 0
    for record in records:
        is_task = isinstance(record, dict) and isinstance(record.get("data"), dict)
        found = record.get("annotations") if is_task else None
        if _are_label_studios(found) and all(each.get("was_cancelled") for each in found or ()):
            skipped += 1
        else:
            yield record
    notes += [f"Skipped {count(skipped, 'task')} of {name} with no annotation."] * bool(skipped)


def _choices(annotations: list[Any]) -> list[Any]:
    """Those of the last annotation in Label Studio's full export."""
    results = [each["result"] for each in annotations if not each.get("was_cancelled")]
    return [choice for part in (results[-1] if results else ()) for choice in part.get("value", {}).get("choices", ())]


def _fields(record: Any, name: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values, those of nested objects by dotted key."""
    if not isinstance(record, dict):
        raise UserError(f"{name} has {excerpt(str(record))} among its objects. Make every record an object.")
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _fields(value, name, f"{prefix}{key}.")
        elif key == "annotations" and isinstance(record.get("data"), dict) and _are_label_studios(value):
            yield "label", _choices(value)
        else:
            yield prefix + key, value


def _record_table(text: TextFile, first: list[Any], records: Iterator[Any], options: ReadOptions) -> Table:
    names: dict[str, str] = {}
    for record in first:
        for key, _ in _fields(record, text.name):
            names.setdefault(_cached_name_key(key), key.strip())
    keys, notes = list(names), list(text.notes)
    if options.label_column or not options.text_columns:  # but in prediction, every row gets an answer
        records = _annotated(records, text.name, notes)

    def cells(batch: Iterable[Any], positions: Iterable[int]) -> dict[int, list[str]]:
        flat = [{_cached_name_key(key): value for key, value in _fields(record, text.name)} for record in batch]
        return {position: [cell_text(record.get(keys[position])) for record in flat] for position in positions}

    def chunks(selection: Selection) -> Iterator[Chunk]:
        while batch := list(islice(records, CHUNK_ROWS)):
            yield {at: _mended(found, text.name, notes) for at, found in cells(batch, selection.positions).items()}

    sample = list(cells(first, range(len(keys))).values())
    return Table(text.name, list(names.values()), True, sample, chunks, notes)


def _mended(cells: list[str], name: str, notes: list[str]) -> pa.Array:
    """JSON can spell half of a character, which is left when a text is cut inside an emoji."""
    try:
        return pa.array(cells, pa.large_string())
    except UnicodeEncodeError:
        if (
            note := f"{name} has half of a character, as of a cut emoji. Each such half was read as U+FFFD."
        ) not in notes:
            notes.append(note)
        return string_array([re.sub("[\ud800-\udfff]", "\ufffd", cell) for cell in cells], name)
