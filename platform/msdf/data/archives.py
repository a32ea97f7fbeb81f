"""A compressed file, or an archive of one file, unpacked to a temporary one."""

import lzma
import tempfile
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from msdf.data.input_file import InputFile
from msdf.data.table import listing
from msdf.errors import UserError, first_line

MAX_UNPACKED_BYTES = 4_000_000_000
# Text packs to a tenth at best. Past this size, a file that grows far more is refused without unpacking the rest.
_ANY_RATIO_BYTES, MAX_RATIO = 100_000_000, 200
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"PK\x03\x04": "zip"}
_CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
_WORKBOOK_PARTS = {"[Content_Types].xml", "xl/workbook.xml", "mimetype"}


def unpacked(file: InputFile) -> InputFile:
    """The file itself, unless it is compressed."""
    with file.preview() as stream:
        start = stream.read(8)
    codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
    if codec is None or (codec == "zip" and not _is_archive(file)):
        return file
    scratch = tempfile.TemporaryDirectory(prefix="msdf-")
    try:
        with file.open_seekable() as packed, Path(scratch.name, "unpacked").open("wb") as target:
            limit = min(max(MAX_RATIO * packed.seek(0, 2), _ANY_RATIO_BYTES), MAX_UNPACKED_BYTES)
            packed.seek(0)
            name, source = _opened(packed, codec, file.name)
            while block := source.read(1 << 22):
                if target.write(block) and target.tell() > limit:
                    raise UserError(
                        f"{file.name} unpacks to more than the limit of {limit // 10**6:,} MB for a file of its size. "
                        "If that is right, unpack it yourself."
                    )
    except (
        OSError,
        EOFError,
        RuntimeError,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise UserError(f"{file.name} cannot be unpacked ({first_line(error)}). Copy it again, or unpack it.") from None
    inner = InputFile(Path(target.name), Path(file.name, name))
    weakref.finalize(inner, scratch.cleanup)
    return inner


def _is_archive(file: InputFile) -> bool:
    """Workbooks are zip files too."""
    try:
        with file.preview() as stream:
            return not _WORKBOOK_PARTS & set(zipfile.ZipFile(stream).namelist())
    except zipfile.BadZipFile:
        return file.suffix == ".zip"


def _opened(packed: IO[bytes], codec: str, name: str) -> tuple[str, Any]:
    if codec != "zip":
        return Path(name).stem, lzma.LZMAFile(packed) if codec == "xz" else pa.input_stream(packed, compression=codec)
    archive = zipfile.ZipFile(packed)
    paths = {each: Path(each.filename) for each in archive.infolist() if not each.is_dir()}
    members = [each for each, path in paths.items() if not path.name.lower().startswith((".", "readme", "licen"))]
    if len(members) != 1:
        found = listing(each.filename for each in members) or "no file"
        raise UserError(f"{name} holds {found}, and not one table. Unpack it, and name the file or the folder.")
    return paths[members[0]].name, archive.open(members[0])
