"""Picks a file's reader, and reads JSON, workbooks, Parquet and in-memory tables. Delimited text has its own module."""

import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TextIO
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from msdf.data.archives import unpacked
from msdf.data.columns import name_key, split_role
from msdf.data.delimited import TABLE_SUFFIXES, read_delimited
from msdf.data.grid import Grid, find_header
from msdf.data.input_file import InputFile, TextFile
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
from msdf.errors import UserError, first_line, nearest
from msdf.files import replacing

_PARQUET = b"PAR1\x15"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_LFS_POINTER = b"version https://git-lfs"
_FASTTEXT_START = re.compile(r"\ufeff?\s*__label__[^\s,;|]+ [^\t\n]*(\n|$)")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: ,(?!\S))?")  # fastText's own examples put a comma after it
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\ufeff?\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\d]|"|\]\s*$))')


def read_file(file: InputFile, options: ReadOptions) -> Table:
    """The content decides the format where it can, since pipes and many files have no suffix."""
    with (file := unpacked(file)).preview() as stream:
        start = stream.read(32)
    if start.startswith(_PARQUET) or file.suffix == ".parquet":
        return _read_parquet(file)
    if start.startswith(_WORKBOOKS):
        return _read_workbook(file, options)
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    text = TextFile(file, options.config.encoding, options.trained.encoding)
    if file.suffix in _JSON_SUFFIXES or (file.suffix not in TABLE_SUFFIXES and _starts_with(text, _JSON_START)):
        return _read_json(text, options)
    if not options.config.separator and _starts_with(text, _FASTTEXT_START):
        return _read_fasttext(text)
    return read_delimited(text, options)


def _read_fasttext(text: TextFile) -> Table:
    rows = ([_FASTTEXT_LABEL.sub("", line), cell_text(_FASTTEXT_LABEL.findall(line))] for line in text.lines())
    first = [["text", "label"], *islice(rows, SAMPLE_ROWS)]
    return Grid(text.name, first, 0, None).table(chain(first, rows), text.notes)


def _starts_with(text: TextFile, pattern: re.Pattern[str]) -> bool:
    with text.open(preview=True) as stream:
        return pattern.match(stream.read(1 << 16)) is not None


# JSON and JSON Lines

_MAX_JSON_DEPTH = 200
_cached_name_key = lru_cache(maxsize=4096)(name_key)
_ARRAY_A_LINE = re.compile(r"\ufeff?\s*\[[^\[{\n].*\]\s*\n\s*\[")
_BLOCK_CHARACTERS = 1 << 18
_LONGEST_TOKEN = 16  # an error this close to the buffer's end may only be a token that is cut short
_SPACE = re.compile(r"[\s\ufeff]*")
# Numbers keep their spelling, as they do in CSV.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def _read_json(text: TextFile, options: ReadOptions) -> Table:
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
    arrays_are_rows = _starts_with(text, _ARRAY_A_LINE)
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


# Workbooks

_MAX_SPARSE_CELLS = 25_000_000  # from A1 to the last filled row and column of a nearly empty sheet
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)([0-9]+)"[^>]*(?<!/)>(?!</)')


def _read_workbook(file: InputFile, options: ReadOptions) -> Table:
    try:
        with file.open_seekable() as stream:
            workbook, sheets = CalamineWorkbook.from_filelike(stream), []
            for name in _candidate_sheets(workbook, file.name, options):
                _refuse_stray_cells(stream, file.name, name)
                sheets.append(workbook.get_sheet_by_name(name, load_merged_cells=False))
    except CalamineError as error:
        raise UserError(
            f"{file.name} is not a workbook that can be opened ({first_line(error)}). "
            "If it is an archive, unpack it; otherwise save it again as xlsx or CSV, without a password."
        ) from None
    longest = max(sheets, key=lambda sheet: sheet.height, default=None)
    if longest is None or not (longest.height or longest.name in (options.config.sheet, options.trained.sheet)):
        raise UserError(f"{file.name} has no visible sheet with rows in it.")
    others = listing(sheet.name for sheet in sheets if sheet.height and sheet is not longest)
    note = f"Read the longest sheet of {file.name}, '{longest.name}', and not {others}; set data.sheet for another."
    cells = longest.to_python(skip_empty_area=False)
    rows = [[] if row.count("") == len(row) else list(map(cell_text, row)) for row in cells]
    first_rows = rows[:SAMPLE_ROWS]
    return Grid(file.name, first_rows, find_header(first_rows, options), None).table(rows, [note] if others else [])


def _candidate_sheets(workbook: CalamineWorkbook, name: str, options: ReadOptions) -> list[str]:
    names = workbook.sheet_names
    if (given := options.config.sheet) and given not in names:
        raise UserError(f"data.sheet: {name} has no sheet '{given}', only {listing(names)}.{nearest(given, names)}")
    if (wanted := given or options.trained.sheet) and wanted in names:
        return [wanted]
    visible = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    return [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == visible]


def _refuse_stray_cells(stream: IO[bytes], name: str, sheet: str) -> None:
    """Calamine allocates every empty cell up to the farthest filled one, and aborts when memory runs out."""
    cells, lowest, rightmost = 0, (0, b""), (0, b"", b"")
    for match in _FILLED_CELL.finditer(_sheet_xml(stream, sheet)):
        letters, row = match.groups()
        cells += 1
        lowest, rightmost = max(lowest, (int(row), letters)), max(rightmost, (len(letters), letters, row))
    width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(rightmost[1])))
    if lowest[0] * width > max(_MAX_SPARSE_CELLS, 20 * cells):
        corners = dict.fromkeys([(rightmost[1] + rightmost[2]).decode(), f"{lowest[1].decode()}{lowest[0]}"])
        raise UserError(
            f"Sheet '{sheet}' of {name} has only {cells:,} filled cells, and reaches as far as cell "
            f"{' and '.join(corners)}. Delete what lies outside the table, or save the table as CSV."
        )


def _sheet_xml(stream: IO[bytes], sheet: str) -> bytes:
    try:
        with zipfile.ZipFile(stream) as archive:
            book, links = (
                ElementTree.fromstring(archive.read(f"xl/{part}"))
                for part in ("workbook.xml", "_rels/workbook.xml.rels")
            )
            about = next(each.attrib for each in book.iterfind(".//{*}sheet") if each.get("name") == sheet)
            link = next(value for key, value in about.items() if key.endswith("}id"))
            target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
            return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (zipfile.BadZipFile, ElementTree.ParseError, KeyError, StopIteration):
        return b""  # xls, ods or a damaged file: Calamine reads or refuses it


# Parquet, and tables from Python

_FEATURES_KEY = b"huggingface"  # where `datasets` keeps its features in a schema


def _read_parquet(source: InputFile) -> Table:
    import pyarrow.parquet as pq

    def unreadable(error: Exception) -> UserError:
        return UserError(f"{source.name} is not a whole Parquet file ({first_line(error)}). Copy or write it again.")

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            with closing(stream):
                yield from file.iter_batches(CHUNK_ROWS, columns=names, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from None

    stream = source.open_seekable()
    try:
        # Buffered, so that memory does not grow with the size of a row group.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        first = next(file.iter_batches(SAMPLE_ROWS, use_threads=False), file.schema_arrow.empty_table())
    except (pa.ArrowException, OSError) as error:
        stream.close()
        raise unreadable(error) from None
    return _arrow_table(source.name, file.schema_arrow, first, batches)


def read_in_memory(rows: object, name: str) -> Table:
    """`rows` is a DataFrame, a Dataset or an Arrow table."""
    table = _to_arrow(rows)
    batches = (table.slice(start, CHUNK_ROWS) for start in range(0, len(table), CHUNK_ROWS))
    return _arrow_table(name, table.schema, table.slice(0, SAMPLE_ROWS), lambda names: batches)


def save_table(table: object, path: Path) -> None:
    """Write Parquet at `path`, whatever its suffix. A DatasetDict becomes a folder with a file for each split."""
    import pyarrow.parquet as pq

    if isinstance(table, Mapping):
        for split, rows in table.items():
            save_table(rows, path / f"{split}.split.parquet")
        return
    with replacing(path) as scratch:
        pq.write_table(_to_arrow(table), scratch)


def _arrow_table(
    name: str,
    schema: pa.Schema,
    first: pa.Table | pa.RecordBatch,
    batches: Callable[[list[str]], Iterator[pa.Table | pa.RecordBatch]],
) -> Table:
    if len(set(schema.names)) < len(schema.names):
        raise UserError(f"{name} has two columns of the same name. Rename one of them.")

    def chunks(selection: Selection) -> Iterator[Chunk]:
        wanted = {position: schema.names[position] for position in selection.positions}
        for batch in batches(list(wanted.values())):
            yield {position: _strings(batch[column], name) for position, column in wanted.items()}

    # Leave images and other binary columns out of the sample, so that they are never guessed.
    opaque = [pa.types.is_struct(field.type) or pa.types.is_binary(field.type) for field in schema]
    sample = [
        [""] * len(first) if skip else _strings(cells, name).to_pylist()
        for cells, skip in zip(first.columns, opaque, strict=True)
    ]
    return Table(name, schema.names, True, sample, chunks, class_names=_class_names(schema))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(_FEATURES_KEY, "{}")).get("info", {}).get("features") or {}
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _strings(cells: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    kind = cells.type
    if (
        pa.types.is_binary(kind)
        or kind in (pa.string(), pa.large_string(), pa.string_view())
        or pa.types.is_integer(kind)
    ):
        try:
            strings = pc.fill_null(cells.cast(pa.large_string()), "")
        except pa.ArrowInvalid:
            raise UserError(f"{name} has a column of bytes that are not UTF-8. Decode them to strings.") from None
        return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings
    return string_array([cell_text(value) for value in cells.to_pylist()], name)


def _to_arrow(table: Any) -> pa.Table:
    if isinstance(table, pa.Table):
        return table
    if _is_a(table, "pandas", "DataFrame"):
        if named := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.assign(**{str(name): table.index.get_level_values(name) for name in named})
        return pa.table(
            [_pandas_column(cells) for _, cells in table.items()], names=[str(name) for name in table.columns]
        )
    if _is_a(table, "datasets", "Dataset"):
        labels = {key: kind for key, kind in table.features.items() if _is_a(kind, "datasets", "ClassLabel")}
        # Slicing applies any shuffle, filter or selection, which `table.data` would not.
        return with_class_names(table.with_format("arrow")[:], {key: kind.names for key, kind in labels.items()})
    raise UserError(
        f"Cannot read a {type(table).__name__} as data. "
        "Give a path, a pandas DataFrame, a datasets.Dataset or a pyarrow Table."
    )


def with_class_names(table: pa.Table, names: Mapping[str, list[str]]) -> pa.Table:
    features = {column: {"_type": "ClassLabel", "names": each} for column, each in names.items()}
    return table.replace_schema_metadata({_FEATURES_KEY: json.dumps({"info": {"features": features}})})


def _is_a(value: object, module: str, name: str) -> bool:
    """isinstance, without importing the library: if it is not loaded, no value can be of its types."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _pandas_column(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, UnicodeEncodeError, OverflowError):  # values of mixed types
        texts = ["" if missing else cell_text(value) for value, missing in zip(cells, cells.isna(), strict=True)]
        return string_array(texts, "The DataFrame")
