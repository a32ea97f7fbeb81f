"""Files and pipes behind one interface: look first, then read."""

import io
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, Protocol

from msdf.errors import UserError

PIPE_PREVIEW_BYTES = 1 << 20


class ByteSource(Protocol):
    name: str
    suffix: str

    def preview(self) -> IO[bytes]:
        """As much as can be seen without using the source up."""

    def open(self) -> IO[bytes]:
        """Everything, once."""

    def open_seekable(self) -> IO[bytes]:
        """Everything, once, for formats whose index is at the end."""


class File:
    def __init__(self, path: Path, known_as: Path | None = None) -> None:
        self._path, self.name, self.suffix = path, str(known_as or path), (known_as or path).suffix.lower()

    def open(self) -> IO[bytes]:
        try:
            return open(self._path, "rb")
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None

    preview = open_seekable = open


class Pipe:
    suffix = ""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name, self._stream = name, stream
        self._start = stream.read(PIPE_PREVIEW_BYTES)

    def preview(self) -> IO[bytes]:
        return io.BytesIO(self._start)

    def open(self) -> IO[bytes]:
        if len(self._start) < PIPE_PREVIEW_BYTES:  # it has ended, and a terminal would wait for a second Ctrl-D
            return self.preview()
        return io.BufferedReader(_Joined(self.preview(), self._stream))

    def open_seekable(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        shutil.copyfileobj(self.open(), copy)
        copy.seek(0)
        return copy


class _Joined(io.RawIOBase):
    def __init__(self, first: IO[bytes], second: IO[bytes]) -> None:
        self._first, self._second = first, second

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._first.read(len(buffer)) or self._second.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)


def byte_source(path: str) -> ByteSource:
    if path == "-":
        return Pipe(sys.stdin.buffer, "standard input")
    file = File(Path(path))
    return file if Path(path).is_file() else Pipe(file.open(), path)
