"""Which reader a file needs. Content decides where it can, since pipes and many files have no suffix."""

from collections.abc import Collection

from msdf.config.schema import DataConfig
from msdf.data.readers.arrow_tables import read_parquet
from msdf.data.readers.byte_sources import ByteSource
from msdf.data.readers.decoding import decode
from msdf.data.readers.delimited import TABLE_SUFFIXES, read_delimited
from msdf.data.readers.habits import Habits
from msdf.data.readers.json_tables import JSON_SUFFIXES, looks_like_json, read_json
from msdf.data.readers.workbooks import read_workbook
from msdf.data.table import Table
from msdf.errors import UserError

_PARQUET = b"PAR1\x15"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_COMPRESSED = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_LFS_POINTER = b"version https://git-lfs"


def read_file(source: ByteSource, config: DataConfig, expected: Collection[str], habits: Habits) -> Table:
    """`expected` are column names that would mark a row as the header."""
    with source.preview() as stream:
        start = stream.read(32)
    if start.startswith(_PARQUET) or source.suffix == ".parquet":
        return read_parquet(source)
    if start.startswith(_WORKBOOKS):
        return read_workbook(source, config, expected, habits)
    if start.startswith(_COMPRESSED):
        raise UserError(f"{source.name} is compressed. Unpack it first.")
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{source.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    text = decode(source, config.encoding, habits.config.encoding)
    if source.suffix in JSON_SUFFIXES or (source.suffix not in TABLE_SUFFIXES and looks_like_json(text)):
        return read_json(text, config, expected)
    return read_delimited(text, config, expected, habits)
