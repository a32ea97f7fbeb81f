"""Rows of cells, from delimited text or a sheet, as a Table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from msdf.data.cells import string_array
from msdf.data.column_kinds import filled
from msdf.data.readers.headers import MOST_TITLE_ROWS, Row, column, extent, survey_rows
from msdf.data.table import CHUNK_ROWS, Chunk, Selection, Table
from msdf.data.wording import count, excerpt
from msdf.errors import UserError


@dataclass(frozen=True)
class Grid:
    name: str
    first_rows: Sequence[Row]
    header_index: int | None
    separator: str | None  # None for a sheet, whose cells cannot spill over

    @property
    def header(self) -> Row | None:
        return None if self.header_index is None else self.first_rows[self.header_index]

    @property
    def start(self) -> int:
        if self.header_index is not None:
            return self.header_index + 1 + survey_rows(self.first_rows[self.header_index + 1 :])
        # Without a header, only a blank row sets a title apart from rows that lack a cell.
        sizes = [len(filled(row)) for row in self.first_rows[:MOST_TITLE_ROWS]]
        first_full = next((index for index, size in enumerate(sizes) if size > 1), 0)
        return first_full if first_full and not sizes[first_full - 1] else 0

    @property
    def body(self) -> list[Row]:
        return [row for row in self.first_rows[self.start :] if filled(row) and row != self.header]

    @property
    def width(self) -> int:
        """The columns that are really there: not the nameless, nearly empty ones that spreadsheets add."""
        body, header = self.body, self.header or []
        if self.separator is None:
            return max(1, max(map(extent, [header, *body])))
        lengths = sorted(len(row) for row in body if len(row) > 1)
        width = len(header) or (lengths[len(lengths) // 10] if lengths else 1)
        while width > max(extent(header), 1) and len(filled(column(body, width - 1))) <= len(body) / 10:
            width -= 1
        return width

    def table(self, rows: Iterable[Row], notes: Sequence[str]) -> Table:
        """`rows` are all of the grid's rows, from its very first."""
        names, body = [*(self.header or []), *[""] * self.width][: self.width], self.body
        said = list(notes)
        if titles := sum(bool(filled(row)) for row in self.first_rows[: self.start] if row is not self.header):
            said.append(f"Skipped {count(titles, 'row')} above the table in {self.name}.")
        return Table(
            name=self.name,
            columns=[name.strip() or str(position) for position, name in enumerate(names)],
            has_header=self.header is not None,
            sample=[column(body, position) for position in range(len(names))],
            chunks=lambda selection: self._chunks(rows, selection, said),
            notes=said,
        )

    def _chunks(self, rows: Iterable[Row], selection: Selection, notes: list[str]) -> Iterator[Chunk]:
        tally: Counter[str] = Counter()
        fitted = self._fitted(rows, selection, tally)
        while batch := list(islice(fitted, CHUNK_ROWS)):
            yield {at: string_array([row[at] for row in batch], self.name) for at in selection.positions}
        if tally["blank"]:
            notes.append(f"Skipped {count(tally['blank'], 'blank row')} in {self.name}.")
        if tally["header"]:
            notes.append(f"Skipped {count(tally['header'], 'repeat')} of the header in {self.name}.")
        if tally["short"]:
            notes.append(f"In {count(tally['short'], 'row')} of {self.name} a cell was missing, and was read as empty.")
        if tally["spilled"]:
            notes.append(
                f"In {count(tally['spilled'], 'row')} of {self.name} the text ran on past the last column; "
                "the pieces were joined again."
            )

    def _fitted(self, rows: Iterable[Row], selection: Selection, tally: Counter[str]) -> Iterator[Row]:
        """The data rows, each with at least `width` cells."""
        width, header, last_used = self.width, self.header, selection.positions[-1]
        for number, row in enumerate(islice(rows, self.start, None), self.start + 1):
            # With one column there is no telling a blank row from an empty text, and predictions must stay in step.
            if width > 1 and not any(map(str.strip, row)):
                tally["blank"] += 1
            elif width > 1 and row == header:
                tally["header"] += 1
            elif len(row) <= width:
                tally["short"] += 0 < len(row) <= last_used
                yield row if len(row) == width else row + [""] * (width - len(row))
            elif self.separator is None or not any(map(str.strip, row[width:])):
                yield row
            elif width - 1 in selection.text:
                tally["spilled"] += 1
                yield [*row[: width - 1], self.separator.join(row[width - 1 : extent(row)])]
            else:
                raise UserError(
                    f"{self.name}, row {number:,}, has {extent(row)} cells where the table has {width} columns: "
                    f"{excerpt(self.separator.join(row))}. Put double quotes around a text that holds "
                    f"{self.separator!r}, or set data.separator or data.quoting if the file was misread."
                )
