"""Several files of one split as one Table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msdf.data.column_kinds import name_key
from msdf.data.readers.byte_sources import ByteSource
from msdf.data.table import SAMPLE_ROWS, Chunk, Selection, Table
from msdf.data.wording import listing
from msdf.errors import UserError


def read_shards(name: str, files: Sequence[ByteSource], read: Callable[[ByteSource], Table]) -> Table:
    tables = (table for table in map(read, files) if any(table.sample))
    opened: list[Table] = []
    for table in tables:  # no more than the sample needs
        opened.append(table)
        if sum(len(each.sample[0]) for each in opened) >= SAMPLE_ROWS:
            break
    if not opened:
        return read(files[0])
    first = opened[0]
    notes = [f"Read {len(files):,} files as {name}: {listing(Path(file.name).name for file in files)}.", *first.notes]

    def chunks(selection: Selection) -> Iterator[Chunk]:
        told = len(first.notes)
        for table in (each for group in (opened, tables) for each in group):
            places = {at: place for at in selection.positions if (place := _place(first, at, table)) is not None}
            if len(places) < len(selection.positions):
                raise UserError(
                    f"{first.name} and {table.name} would be one split, but their columns differ: "
                    f"{listing(first.columns)} against {listing(table.columns)}. Make them alike, or name one file."
                )
            text = tuple(places[at] for at in selection.text)
            for chunk in table.chunks(Selection(text, others=tuple(places.values()))):
                yield {at: chunk[place] for at, place in places.items()}
            notes.extend(table.notes[told:])
            told = 0

    sample = [
        [cell for table in opened if (place := _place(first, at, table)) is not None for cell in table.sample[place]]
        for at in range(len(first.columns))
    ]
    return replace(first, name=name, sample=[cells[:SAMPLE_ROWS] for cells in sample], chunks=chunks, notes=notes)


def _place(first: Table, position: int, table: Table) -> int | None:
    """Where `table` has that column of the first file."""
    if table.columns == first.columns or not (first.has_header and table.has_header):
        return position if len(table.columns) == len(first.columns) else None
    keys, key = [name_key(name) for name in table.columns], name_key(first.columns[position])
    return keys.index(key) if key in keys else None
