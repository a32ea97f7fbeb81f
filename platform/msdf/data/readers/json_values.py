"""The records of a JSON or JSON Lines file, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from msdf.data.limits import MAX_JSON_DEPTH
from msdf.errors import UserError

_BLOCK_CHARACTERS = 1 << 18
_LONGEST_TOKEN = 16  # an error this near the end of the buffer may be a token that the block cut in two
_SPACE = re.compile(r"[\s\ufeff]*")
# Numbers keep their spelling, as they do in CSV.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def json_values(text: TextIO, name: str, one_a_line: bool) -> Iterator[Any]:
    """The items of a top-level array, or else the top-level values. The standard library reads only whole files."""
    scanner = _Scanner(text, name)
    while scanner.peek():
        if scanner.peek() != "[" or one_a_line:
            yield scanner.value()
            continue
        scanner.skip("[")
        while not scanner.skip("]"):
            yield scanner.value()
            if not scanner.skip(",") and scanner.peek() != "]":
                raise scanner.error("Expecting ',' or ']'")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, list | dict)]:
        depth, level = (
            depth + 1,
            [item for each in level for item in (each.values() if isinstance(each, dict) else each)],
        )
    return depth


class _Scanner:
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
                if end - self._at > 2 * MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
                    raise self._too_deep()
                if end < len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                    self._at = end
                    return value

    def error(self, problem: str, at: int | None = None) -> UserError:
        return UserError(f"{self._place(at)}, is not valid JSON ({problem}). Correct it there or just above.")

    def _too_deep(self) -> UserError:
        return UserError(f"{self._place()}, is nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")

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
