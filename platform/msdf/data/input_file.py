"""Files and pipes, as bytes and as text. Each can be previewed many times and read in full once."""

import codecs
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import chardet

from msdf.data.table import MAX_LINE_CHARACTERS, MAX_TEXT_CHARACTERS, clean_text
from msdf.errors import UserError

_PIPE_PREVIEW_BYTES = 1 << 20


class InputFile:
    """A file, a pipe, or "-" for standard input. `known_as` names an unpacked file after its archive."""

    def __init__(self, path: str | Path, known_as: Path | None = None) -> None:
        self.name = "standard input" if path == "-" else str(known_as or path)
        self.suffix = Path(self.name).suffix.lower()
        self._path, self._pipe_start = path, b""
        self._pipe: IO[bytes] | None = None
        if path == "-" or not Path(path).is_file():
            stream: Any = sys.stdin.buffer if path == "-" else self.open()
            self._pipe = io.BufferedReader(stream, _PIPE_PREVIEW_BYTES)
            self._pipe_start = self._pipe.peek()
            if not self.preview_is_partial:  # reading a terminal again would wait for a second Ctrl-D
                self._pipe.detach()
                self._pipe = self.preview()

    @property
    def preview_is_partial(self) -> bool:
        return len(self._pipe_start) == _PIPE_PREVIEW_BYTES

    def preview(self) -> IO[bytes]:
        """The whole of a file, or the start of a pipe."""
        return io.BytesIO(self._pipe_start) if self._pipe else self.open()

    def open(self) -> IO[bytes]:
        try:
            return self._pipe or open(self._path, "rb")
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None

    def open_seekable(self) -> IO[bytes]:
        """For Parquet and workbooks, whose index is at the end."""
        if not self._pipe:
            return self.open()
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        shutil.copyfileobj(self._pipe, copy)
        copy.seek(0)
        return copy


class TextFile:
    """An InputFile in the given encoding, or else in the one that chardet finds."""

    def __init__(self, file: InputFile, encoding: str | None = None, trained_encoding: str | None = None) -> None:
        self.file, self.name = file, file.name
        self.encoding = encoding or _detect_encoding(file, trained_encoding)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding: '{encoding}' is not an encoding. Try utf-8, gbk or cp1252.") from None
        note = f"Read {self.name} as {self.encoding}; set data.encoding if that is wrong."
        self.notes = [] if encoding or self.encoding == "utf-8" else [note]

    @contextmanager
    def open(self, preview: bool = False) -> Iterator[TextIO]:
        # A pipe's preview may end inside a character, so only the full read reports bad bytes.
        stream, errors = (self.file.preview(), "replace") if preview else (self.file.open(), "strict")
        try:
            with io.TextIOWrapper(stream, self.encoding, errors) as text:
                yield text
        except UnicodeError as error:
            place = str(error)
            if isinstance(error, UnicodeDecodeError):
                place = f"it cannot be decoded at the end of {error.object[max(error.start - 30, 0) : error.end]!r}"
            raise UserError(
                f"{self.name} is not {self.encoding} throughout: {place}. "
                "Give its encoding as data.encoding, or save it as UTF-8."
            ) from None

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        with self.open(preview=True) as stream:
            return pattern.match(stream.read(1 << 16)) is not None

    def document(self) -> str:
        """The whole file as one text."""
        with self.open() as stream:
            content = stream.read(MAX_TEXT_CHARACTERS + 1)
        if len(content) > MAX_TEXT_CHARACTERS:
            raise UserError(f"{self.name} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        return clean_text(content.removeprefix("\ufeff"))

    def lines(self, preview: bool = False) -> Iterator[str]:
        with self.open(preview) as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{self.name}, line {number:,}, is longer than the limit of {MAX_LINE_CHARACTERS:,} "
                        "characters. Shorten it, or check that the file has line breaks."
                    )
                yield line.removeprefix("\ufeff")  # concatenated files have a byte order mark where each began


def _detect_encoding(file: InputFile, trained: str | None) -> str:
    with file.preview() as stream:
        # Sample from the first block that is not ASCII, since ASCII fits nearly every encoding.
        sample = next((block for block in iter(partial(stream.read, 4096), b"") if not block.isascii()), b"")
        if not sample:
            stream.seek(0)
        sample += stream.read(chardet.DEFAULT_MAX_BYTES)
    if b"\0" not in sample:
        sample = sample.replace(b"\x01", b"\t")  # chardet takes Hive's separator for binary data
    # It also mistakes the common Latin-1 for the rare ISO-8859-15.
    found = chardet.detect(
        sample, prefer_superset=not sample.isascii(), compat_names=False, exclude_encodings=["iso8859-15"]
    )["encoding"]
    if trained and not (found or "").startswith(("ascii", "utf")):
        with suppress(UnicodeError):
            codecs.getincrementaldecoder(trained)().decode(sample)  # the sample may end inside a character
            found = trained
    if found is None:
        raise UserError(
            f"{file.name} is not text, Parquet or a workbook. Save it as CSV, JSON, Parquet or xlsx; "
            "if it is text, give data.encoding."
        )
    found = codecs.lookup(found).name
    return "utf-8" if found in ("ascii", "utf-8-sig") else found
