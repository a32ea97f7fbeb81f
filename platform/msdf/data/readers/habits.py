"""The reading settings that a model was trained with. Each holds for another file only where that file fits it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from msdf.config.schema import DataConfig
from msdf.data.column_kinds import filled, name_key
from msdf.data.readers.headers import Row, column, find_header, known_names

_PUNCTUATION = " ,;:-"  # what a line of text holds without being divided


@dataclass(frozen=True)
class Habits:
    config: DataConfig = field(default_factory=DataConfig)
    text_columns: Sequence[str] = ()
    labels: Collection[str] = ()  # as files have them

    def divides(self, rows: Sequence[Row], separator: str) -> bool:
        """Whether `rows`, the first lines split at the trained separator, are a table."""
        rows = [row for row in rows if filled(row)]
        divided = [row for row in rows if len(row) > 1]
        if len(divided) <= len(rows) / 2:
            return False
        if any(self._are_labels(column(divided, position)) for position in range(len(divided[-1]))):
            return True
        return len(rows[0]) > 1 and (bool(separator.strip(_PUNCTUATION)) or self._names_the_text(rows[0]))

    def header_index(self, rows: Sequence[Row], given: bool | None, expected: Collection[str]) -> int | None:
        found = find_header(rows, given, expected)
        if given is not None or self.config.header is None:
            return found
        if self.config.header:
            forced = find_header(rows, True, expected)
            return forced if forced is not None and self._names_the_text(rows[forced]) else found
        if found is None or set(filled(rows[found])) & set(self.labels):
            return None
        return found if known_names(rows[found], expected) else None

    def _are_labels(self, cells: Sequence[str]) -> bool:
        return sum(cell.strip() in self.labels for cell in cells) > len(cells) / 2

    def _names_the_text(self, row: Row) -> bool:
        return set(map(name_key, self.text_columns)) <= set(map(name_key, row))


NO_HABITS = Habits()
