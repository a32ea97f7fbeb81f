"""Picks a file's reader, and reads fastText lines, workbooks, Parquet and in-memory tables."""

import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from msdf.data.archives import unpacked
from msdf.data.delimited import TABLE_SUFFIXES, read_delimited
from msdf.data.grid import Grid, find_header
from msdf.data.input_file import InputFile, TextFile
from msdf.data.json_rows import read_json
from msdf.data.table import (
    CHUNK_ROWS,
    SAMPLE_ROWS,
    Chunk,
    ReadOptions,
    Selection,
    Table,
    cell_text,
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
    if file.suffix in _JSON_SUFFIXES or (file.suffix not in TABLE_SUFFIXES and text.starts_with(_JSON_START)):
        return read_json(text, options)
    if not options.config.separator and text.starts_with(_FASTTEXT_START):
        return _read_fasttext(text)
    return read_delimited(text, options)


def _read_fasttext(text: TextFile) -> Table:
    rows = ([_FASTTEXT_LABEL.sub("", line), cell_text(_FASTTEXT_LABEL.findall(line))] for line in text.lines())
    first = [["text", "label"], *islice(rows, SAMPLE_ROWS)]
    return Grid(text.name, first, 0, None).table(chain(first, rows), text.notes)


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
    if _is_a(table, "pandas", "Series"):
        table = table.to_frame("text" if table.name is None else table.name)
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
