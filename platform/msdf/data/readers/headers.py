"""Which row of a grid of cells, if any, names the columns."""

from collections import Counter
from collections.abc import Collection, Sequence
from statistics import median_low

from msdf.data.column_kinds import (
    LABEL_NAMES,
    TEXT_NAMES,
    filled,
    holds_categories,
    holds_numbers,
    is_number,
    name_key,
)

Row = list[str]

MOST_TITLE_ROWS = 20


def find_header(rows: Sequence[Row], header: bool | None, expected: Collection[str]) -> int | None:
    """The index of the header among the first rows. `expected` are names that the user or a model gave."""
    used = [index for index, row in enumerate(rows) if filled(row)]
    if header is False or not used:
        return None
    body = [rows[index] for index in used]
    asked = _keys(expected)
    for search in (_of_survey, _by_names, _by_contrast, _lone_name):
        if (found := search(body, asked)) is not None:
            return used[found]
    return used[_first_full_row(body) or 0] if header else None


def survey_rows(rows: Sequence[Row]) -> int:
    """How many of `rows`, which follow a header, belong to it: Qualtrics writes two more, and SurveyMonkey one."""
    used = [(index, row) for index, row in enumerate(rows[:MOST_TITLE_ROWS]) if filled(row)]
    for second, (index, row) in enumerate(used[:2]):
        if any(cell.startswith('{"ImportId":') or (cell == "Open-Ended Response" and not second) for cell in row):
            return index + 1
    return 0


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


def _of_survey(rows: Sequence[Row], asked: set[str]) -> int | None:
    return next((index for index in range(MOST_TITLE_ROWS) if survey_rows(rows[index + 1 : index + 3])), None)


def _by_names(rows: Sequence[Row], asked: set[str]) -> int | None:
    only_titles_above = True
    for index, row in enumerate(rows[:MOST_TITLE_ROWS]):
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
        if len(unique) < len(filled(row)):  # a value that comes again: the data has begun
            return None
        only_titles_above &= len(filled(row)) < 2
    return None


def _by_contrast(rows: Sequence[Row], asked: set[str]) -> int | None:
    """A first row with a word above a column of numbers, or with a value of its own above a column of categories."""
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
        # Where many values occur once, one more says nothing.
        categories = holds_categories(cells) and sum(times == 1 for times in counts.values()) <= 1 + len(counts) / 10
        named = all(map(_could_be_name, row)) or name_key(cell) in LABEL_NAMES
        stands_out |= holds_numbers(cells) or (categories and named)
    return index if stands_out else None


def _lone_name(rows: Sequence[Row], asked: set[str]) -> int | None:
    return 0 if extent(rows[0]) == 1 and name_key(rows[0][0]) in TEXT_NAMES | asked else None


def _first_full_row(rows: Sequence[Row]) -> int | None:
    usual = median_low(map(extent, rows))
    full = (i for i, row in enumerate(rows[:MOST_TITLE_ROWS]) if len(filled(row)) >= 2 and extent(row) >= usual)
    return next(full, None) if usual >= 2 else None


def _is_numbered(row: Row) -> bool:
    """pandas writes 0, 1, ... for a frame whose columns have no names."""
    cells = filled(row)
    return len(cells) >= 2 and cells == [str(number) for number in range(len(cells))]


def _could_be_name(cell: str) -> bool:
    name = cell.strip()
    return len(name.split()) <= 3 and len(name) <= (30 if name.isascii() else 12) and not name.endswith(tuple(".!。！"))
