"""JSON and JSON Lines as a Table."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from msdf.config.schema import DataConfig
from msdf.data.cells import cell_text, string_array
from msdf.data.column_kinds import name_key
from msdf.data.readers.decoding import TextSource
from msdf.data.readers.grids import Grid
from msdf.data.readers.headers import find_header
from msdf.data.readers.json_values import json_values
from msdf.data.table import CHUNK_ROWS, SAMPLE_ROWS, Chunk, Selection, Table
from msdf.data.wording import excerpt, listing
from msdf.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\ufeff?\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\d]|"|\]\s*$))')
_ARRAY_A_LINE = re.compile(r"\ufeff?\s*\[[^\[{\n].*\]\s*\n\s*\[")
_key = lru_cache(maxsize=4096)(name_key)


def looks_like_json(text: TextSource) -> bool:
    return _starts_with(text, _JSON_START)


def read_json(text: TextSource, config: DataConfig, expected: Collection[str]) -> Table:
    values = _values(text)
    first = list(islice(values, SAMPLE_ROWS))
    if len(first) == 1 and isinstance(first[0], dict) and (inner := _unwrapped(first[0], text.name)) is not None:
        values = iter(inner)
        first = list(islice(values, SAMPLE_ROWS))
    if first and isinstance(first[0], dict):
        return _record_table(text, first, chain(first, values))
    rows = [_row(value) for value in first]
    header_index = find_header(rows, config.header, expected) if first and isinstance(first[0], list) else None
    return Grid(text.name, rows, header_index, None).table(chain(rows, map(_row, values)), text.notes)


def _starts_with(text: TextSource, pattern: re.Pattern[str]) -> bool:
    with text.preview() as preview:
        return pattern.match(preview.read(1 << 16)) is not None


def _values(text: TextSource) -> Iterator[Any]:
    one_a_line = _starts_with(text, _ARRAY_A_LINE)
    with text.open() as stream:
        yield from json_values(stream, text.name, one_a_line)


def _row(value: Any) -> list[str]:
    return [cell_text(cell) for cell in value] if isinstance(value, list) else [cell_text(value)]


def _unwrapped(document: dict[str, Any], name: str) -> list[Any] | None:
    """The records inside a file that is one object, or None if that object is itself the only record."""
    if isinstance(document.get("text"), str):
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), _row(row), strict=False)) for row in document["data"]]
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


def _fields(record: Any, name: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values, those of nested objects by dotted key."""
    if not isinstance(record, dict):
        raise UserError(f"{name} has {excerpt(str(record))} among its objects. Make every record an object.")
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _fields(value, name, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _record_table(text: TextSource, first: list[Any], records: Iterator[Any]) -> Table:
    names: dict[str, str] = {}
    for record in first:
        for key, _ in _fields(record, text.name):
            names.setdefault(_key(key), key.strip())
    keys = list(names)

    def cells(batch: Iterable[Any], positions: Iterable[int]) -> dict[int, list[str]]:
        flat = [{_key(key): value for key, value in _fields(record, text.name)} for record in batch]
        return {position: [cell_text(record.get(keys[position])) for record in flat] for position in positions}

    def chunks(selection: Selection) -> Iterator[Chunk]:
        while batch := list(islice(records, CHUNK_ROWS)):
            yield {at: string_array(found, text.name) for at, found in cells(batch, selection.positions).items()}

    sample = list(cells(first, range(len(keys))).values())
    return Table(text.name, list(names.values()), True, sample, chunks, list(text.notes))
