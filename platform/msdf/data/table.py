"""What a source of any format looks like once it is open."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

SAMPLE_ROWS = 1000
CHUNK_ROWS = 4096

Chunk = dict[int, pa.Array]
"""Some rows' cells, by column position: large_string, with "" for a missing cell."""


@dataclass(frozen=True)
class Selection:
    """The positions of the columns in use."""

    text: tuple[int, ...]
    label: int | None = None
    group: int | None = None
    split: int | None = None
    verdict: int | None = None  # an annotator's accept or reject of the label
    others: tuple[int, ...] = ()

    @property
    def positions(self) -> list[int]:
        used = {*self.text, self.label, self.group, self.split, self.verdict, *self.others}
        return sorted(position for position in used if position is not None)


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    columns: list[str]  # a column without a name goes by its position
    has_header: bool
    sample: list[list[str]]  # the first cells of each column
    chunks: Callable[[Selection], Iterator[Chunk]]  # call it once: the source may be a pipe
    notes: list[str] = field(default_factory=list)  # complete only when the chunks are used up
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, from a ClassLabel feature
