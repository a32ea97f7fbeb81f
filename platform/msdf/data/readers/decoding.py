"""Bytes to text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, TextIO

import chardet

from msdf.data.limits import MAX_LINE_CHARACTERS
from msdf.data.readers.byte_sources import ByteSource
from msdf.errors import UserError

_BOM = "\ufeff"
_HIVE_SEPARATOR = b"\x01"


@dataclass(frozen=True)
class TextSource:
    source: ByteSource
    encoding: str
    notes: list[str]

    @property
    def name(self) -> str:
        return self.source.name

    def preview(self) -> TextIO:
        # A pipe's preview may end inside a character. Real damage is reported by open().
        return io.TextIOWrapper(self.source.preview(), self.encoding, errors="replace")

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(self.source.open(), self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise UserError(
                f"{self.name} is not {self.encoding} throughout{_place_of(error)}. "
                "Give its encoding as data.encoding, or save it as UTF-8."
            ) from None

    def lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{self.name}, line {number:,}, is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Shorten it, or check that the file has line breaks."
                )
            yield line.removeprefix(_BOM)  # on any line: joined files have one where each began


def decode(source: ByteSource, encoding: str | None, trained: str | None = None) -> TextSource:
    """`trained` is the encoding of a model's training files. It goes before any guess but Unicode."""
    if encoding is not None:
        try:
            "".encode(encoding)
        except LookupError:
            raise UserError(f"data.encoding: '{encoding}' is not an encoding. Try utf-8, gbk or cp1252.") from None
        return TextSource(source, encoding, [])
    with source.preview() as stream:
        sample = _telling_bytes(stream)
    sample = sample.replace(_HIVE_SEPARATOR, b"\t") if b"\0" not in sample else sample  # or it passes for binary
    # ISO-8859-15 is rare, and is taken for the very common Latin-1.
    found = chardet.detect(
        sample, prefer_superset=not sample.isascii(), compat_names=False, exclude_encodings=["iso8859-15"]
    )["encoding"]
    if trained and not (found or "").startswith(("ascii", "utf")) and _decodes(sample, trained):
        found = trained
    if found is None:
        raise UserError(
            f"{source.name} is not text, Parquet or a workbook. Save it as CSV, JSON, Parquet or xlsx; "
            "if it is text, give data.encoding."
        )
    found = codecs.lookup(found).name
    if found in ("ascii", "utf-8", "utf-8-sig"):
        return TextSource(source, "utf-8", [])
    return TextSource(source, found, [f"Read {source.name} as {found}; set data.encoding if that is wrong."])


def _decodes(sample: bytes, encoding: str) -> bool:
    try:
        codecs.getincrementaldecoder(encoding)().decode(sample)  # which lets the sample end inside a character
    except UnicodeError:
        return False
    return True


def _telling_bytes(stream: IO[bytes]) -> bytes:
    """The stretch where ASCII ends, however far in: what comes before it fits nearly every encoding."""
    for block in iter(partial(stream.read, 4096), b""):
        if not block.isascii():
            return block + stream.read(chardet.DEFAULT_MAX_BYTES)
    stream.seek(0)
    return stream.read(chardet.DEFAULT_MAX_BYTES)


def _place_of(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return f" ({error})"
    return f": it cannot be decoded at the end of {error.object[max(error.start - 30, 0) : error.end]!r}"
