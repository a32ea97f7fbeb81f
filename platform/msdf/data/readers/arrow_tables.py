"""Parquet files and Arrow tables as a Table."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from msdf.data.cells import cell_text, string_array
from msdf.data.readers.byte_sources import ByteSource
from msdf.data.table import CHUNK_ROWS, SAMPLE_ROWS, Chunk, Selection, Table
from msdf.errors import UserError, first_line

_FEATURES_KEY = b"huggingface"  # where `datasets` keeps its features in a schema


def read_arrow(table: pa.Table, name: str) -> Table:
    batches = (table.slice(start, CHUNK_ROWS) for start in range(0, len(table), CHUNK_ROWS))
    return _table(name, table.schema, table.slice(0, SAMPLE_ROWS), lambda names: batches)


def read_parquet(source: ByteSource) -> Table:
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
    return _table(source.name, file.schema_arrow, first, batches)


def with_class_names(table: pa.Table, class_names: Mapping[str, list[str]]) -> pa.Table:
    features = {column: {"_type": "ClassLabel", "names": names} for column, names in class_names.items()}
    return table.replace_schema_metadata({_FEATURES_KEY: json.dumps({"info": {"features": features}})})


def _table(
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

    # Images and the like are no candidates for the text.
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
