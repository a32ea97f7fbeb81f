"""Rows of cells from delimited text, a sheet or JSON arrays: find the header, skip what is not data, make a Table."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from statistics import median_low

from msdf.data.columns import LABEL_NAMES, TEXT_NAMES, filled, holds_categories, holds_numbers, is_number, name_key
from msdf.data.table import CHUNK_ROWS, Chunk, ReadOptions, Selection, Table, count, excerpt, string_array
from msdf.errors import UserError

Row = list[str]

_MAX_TITLE_ROWS = 20


class Grid:
    """A table's layout, judged from its first rows. `separator` is None for a sheet or JSON."""

    def __init__(self, name: str, first_rows: Sequence[Row], header_index: int | None, separator: str | None) -> None:
        self.name, self.first_rows, self.separator = name, first_rows, separator
        self.header = None if header_index is None else first_rows[header_index]
        self.start = _first_data_row(first_rows, header_index)
        self.body = [row for row in first_rows[self.start :] if filled(row) and row != self.header]
        self.width = self._count_columns()

    def _count_columns(self) -> int:
        """Leaves out the nameless, nearly empty columns that spreadsheets add on the right."""
        body, header = self.body, self.header or []
        if self.separator is None:
            return max(1, max(map(extent, [header, *body])))
        lengths = sorted(len(row) for row in body if len(row) > 1)
        width = len(header) or (lengths[len(lengths) // 10] if lengths else 1)
        while width > max(extent(header), 1) and len(filled(column(body, width - 1))) <= len(body) / 10:
            width -= 1
        return width

    def table(self, rows: Iterable[Row], notes: Sequence[str]) -> Table:
        """`rows` are all of the source's rows, titles and header included."""
        names, body = [*(self.header or []), *[""] * self.width][: self.width], self.body
        all_notes = list(notes)
        if titles := sum(bool(filled(row)) for row in self.first_rows[: self.start] if row is not self.header):
            all_notes.append(f"Skipped {count(titles, 'row')} above the table in {self.name}.")
        return Table(
            name=self.name,
            columns=[name.strip() or str(position) for position, name in enumerate(names)],
            has_header=self.header is not None,
            sample=[column(body, position) for position in range(len(names))],
            chunks=lambda selection: self._chunks(rows, selection, all_notes),
            notes=all_notes,
        )

    def _chunks(self, rows: Iterable[Row], selection: Selection, notes: list[str]) -> Iterator[Chunk]:
        tally: Counter[str] = Counter()
        data_rows = self._data_rows(rows, selection, tally)
        while batch := list(islice(data_rows, CHUNK_ROWS)):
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

    def _data_rows(self, rows: Iterable[Row], selection: Selection, tally: Counter[str]) -> Iterator[Row]:
        """The data rows, each with at least `width` cells."""
        width, header, last_used = self.width, self.header, selection.positions[-1]
        for number, row in enumerate(islice(rows, self.start, None), self.start + 1):
            # With one column, a blank row is an empty text: predictions must line up with the input.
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


def find_header(rows: Sequence[Row], options: ReadOptions) -> int | None:
    """The index of the header among the first rows, or None."""
    given, trained, expected = options.config.header, options.trained.header, options.expected_columns
    found = _guess_header(rows, given, expected)
    if given is not None or trained is None:
        return found
    if trained:
        forced = _guess_header(rows, True, expected)
        return forced if forced is not None and names_all(rows[forced], options.text_columns) else found
    if found is None or set(filled(rows[found])) & set(options.labels):
        return None
    return found if known_names(rows[found], expected) else None


def names_all(row: Row, names: Collection[str]) -> bool:
    return set(map(name_key, names)) <= set(map(name_key, row))


def known_names(row: Row, expected: Collection[str]) -> int:
    known = TEXT_NAMES | LABEL_NAMES | _keys(expected)
    return sum(name_key(cell) in known for cell in row)


def extent(row: Row) -> int:
    """The number of cells up to the last filled one."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)


def column(rows: Sequence[Row], position: int) -> list[str]:
    return [row[position] if position < len(row) else "" for row in rows]


def _keys(names: Collection[str]) -> set[str]:
    return {name_key(name) for name in names if not is_number(name)}


def _first_data_row(rows: Sequence[Row], header_index: int | None) -> int:
    if header_index is not None:
        return header_index + 1 + _survey_rows(rows[header_index + 1 :])
    # Without a header, a short row counts as a title only if a blank row follows it.
    sizes = [len(filled(row)) for row in rows[:_MAX_TITLE_ROWS]]
    first_full = next((index for index, size in enumerate(sizes) if size > 1), 0)
    return first_full if first_full and not sizes[first_full - 1] else 0


def _guess_header(rows: Sequence[Row], has_header: bool | None, expected: Collection[str]) -> int | None:
    used = [index for index, row in enumerate(rows) if filled(row)]
    if has_header is False or not used:
        return None
    rows, asked = [rows[index] for index in used], _keys(expected)
    found = next((at for at in range(_MAX_TITLE_ROWS) if _survey_rows(rows[at + 1 : at + 3])), None)
    if found is None:
        found = _header_by_names(rows, asked)
    if found is None:
        found = _header_by_contrast(rows)
    if found is None and extent(rows[0]) == 1 and name_key(rows[0][0]) in TEXT_NAMES | asked:
        found = 0
    if found is None and has_header:
        found = _first_full_row(rows) or 0
    return None if found is None else used[found]


def _survey_rows(rows: Sequence[Row]) -> int:
    """The number of extra header rows at the start of `rows`: Qualtrics writes two, and SurveyMonkey one."""
    used = [(index, row) for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if filled(row)]
    for second, (index, row) in enumerate(used[:2]):
        if any(cell.startswith('{"ImportId":') or (cell == "Open-Ended Response" and not second) for cell in row):
            return index + 1
    return 0


def _header_by_names(rows: Sequence[Row], asked: set[str]) -> int | None:
    """The first row that holds usual or expected column names."""
    only_titles_above = True
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if extent(row) < 2:
            continue
        if known_names(row, asked) >= 2 or (only_titles_above and _is_numbered(row)):
            return index
        below = [other for other in rows[index + 1 :] if other != row]
        unique = [cell for at, cell in enumerate(row) if cell.strip() and cell.strip() not in filled(column(below, at))]
        if not any(map(is_number, row)):
            if any(name_key(cell) in asked for cell in unique):
                return index
            if only_titles_above and known_names(unique, ()) and all(map(_could_be_name, row)):
                return index
        if len(unique) < len(filled(row)):  # a value repeats further down, so this row is data
            return None
        only_titles_above &= len(filled(row)) < 2
    return None


def _header_by_contrast(rows: Sequence[Row]) -> int | None:
    """The first full row, if it has a word above a column of numbers, or a unique value above one of categories."""
    index = _first_full_row(rows)
    if index is None or any(map(is_number, rows[index])):
        return None
    row = rows[index]
    below = [other for other in rows[index + 1 :] if other != row]
    stands_out = False
    for position, cell in enumerate(row):
        cells = column(below, position)
        counts = Counter(value.casefold() for value in filled(cells))
        if not cell.strip() or cell.strip().casefold() in ("na", "nan", "null"):
            continue
        if cell.strip().casefold() in counts:
            return None
        # A unique value is no evidence in a column that has many of them.
        categories = holds_categories(cells) and sum(times == 1 for times in counts.values()) <= 1 + len(counts) / 10
        named = all(map(_could_be_name, row)) or name_key(cell) in LABEL_NAMES
        stands_out |= holds_numbers(cells) or (categories and named)
    return index if stands_out else None


def _first_full_row(rows: Sequence[Row]) -> int | None:
    usual = median_low(map(extent, rows))
    full = (i for i, row in enumerate(rows[:_MAX_TITLE_ROWS]) if len(filled(row)) >= 2 and extent(row) >= usual)
    return next(full, None) if usual >= 2 else None


def _is_numbered(row: Row) -> bool:
    """pandas writes 0, 1, ... for a frame whose columns have no names."""
    cells = filled(row)
    return len(cells) >= 2 and cells == [str(number) for number in range(len(cells))]


def _could_be_name(cell: str) -> bool:
    name = cell.strip()
    return len(name.split()) <= 3 and len(name) <= (30 if name.isascii() else 12) and not name.endswith(tuple(".!。！"))
