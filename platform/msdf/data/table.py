"""What every stage shares: the open table, the options it is read with, its cells as strings, and the size limits."""

import datetime
import json
import math
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from msdf.config.schema import DataConfig
from msdf.errors import UserError

SAMPLE_ROWS = 1000
CHUNK_ROWS = 4096
MAX_TEXT_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 10_000_000  # a line holds other columns too, and JSON escapes a character in up to twelve
MAX_CLASSES = 1_000

Chunk = dict[int, pa.Array]
"""Some rows' cells, by column position: large_string, with "" for a missing cell."""


@dataclass(frozen=True)
class ReadOptions:
    """The user's settings and, for any file but the train file, what is known from training."""

    config: DataConfig
    text_columns: Sequence[str] = ()
    label_column: str = ""
    labels: Collection[str] = ()  # as the files spell them
    trained: DataConfig = field(default_factory=DataConfig)  # each setting applies only to a file that fits it

    @property
    def expected_columns(self) -> list[str]:
        """The names that would mark a row as the header."""
        config = self.config
        split = None if (config.split or "").lower() == "none" else config.split
        names = (*(config.text or ()), config.pair, config.label, config.group, config.time, split, *self.text_columns)
        return [each for name in (*names, self.label_column) if name for each in names_in(name)]

    @property
    def paired(self) -> bool:
        return bool(self.config.pair or self.trained.pair)

    @property
    def joining(self) -> dict[str, Any]:
        """`Selection`'s fields on how the text columns become one text."""
        shares = self.config.long_columns == self.trained.long_columns == "share"
        return {"paired": self.paired, "marked": shares and not self.paired}


@dataclass(frozen=True)
class Selection:
    """The positions of the columns in use."""

    text: tuple[int, ...]
    label: int | None = None
    group: int | None = None
    split: int | None = None
    time: int | None = None
    answer: int | None = None  # Prodigy's accept or reject
    others: tuple[int, ...] = ()
    paired: bool = False  # whether the last text column is the second of a pair
    marked: bool = False  # whether a mark, and not a space, stands between text columns

    @property
    def positions(self) -> list[int]:
        used = {*self.text, self.label, self.group, self.split, self.time, self.answer, *self.others}
        return sorted(position for position in used if position is not None)


@dataclass(frozen=True)
class Table:
    """An open source of any format."""

    name: str  # for messages
    columns: list[str]  # a column without a name is named by its position
    has_header: bool
    sample: list[list[str]]  # the first cells of each column
    chunks: Callable[[Selection], Iterator[Chunk]]  # call it once: the source may be a pipe
    notes: list[str] = field(default_factory=list)  # complete only when the chunks are used up
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, from a ClassLabel feature
    label_lists: int | None = None  # the position of a column that joins several of 0 and 1


def names_in(name: str) -> list[str]:
    """The columns that a name stands for: itself, or those of a JSON list."""
    with suppress(ValueError):
        if name.startswith('["'):
            return list(map(str, json.loads(name)))
    return [name]


def cell_text(value: object) -> str:
    """Any value as a string, so that a row reads the same in every format."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, list | tuple):
        # Inner lists are not dumped as JSON: that would double their backslashes at every level.
        items = [str(item) if isinstance(item, list) and len(value) > 1 else cell_text(item) for item in value]
        return json.dumps(items, ensure_ascii=False) if len(items) > 1 else "".join(items)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def clean_text(text: str) -> str:
    """Remove the differences that depend on where a text was saved: padding, line ends and composed accents."""
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\r", "\n"))


def string_array(cells: Sequence[str], source: str) -> pa.Array:
    try:
        return pa.array(cells, pa.large_string())
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end]
        raise UserError(
            f"{source} holds half of a character (a lone surrogate), at the end of {excerpt(around)}. "
            "The text was probably cut inside an emoji: remove that half."
        ) from None


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def excerpt(text: str, width: int = 60) -> str:
    return repr(text if len(text) <= width else text[:width] + "...")


def listing(names: Iterable[str], most: int = 8, width: int = 40) -> str:
    every = list(names)
    shown = ", ".join(excerpt(name, width) for name in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most:,} more"
