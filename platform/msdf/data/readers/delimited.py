"""CSV and its relatives, and files of one text a line."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from msdf.config.schema import DataConfig
from msdf.data.column_kinds import filled, holds_categories, holds_numbers
from msdf.data.readers.decoding import TextSource
from msdf.data.readers.dialects import Dialect, find_dialect, with_quoting
from msdf.data.readers.grids import Grid
from msdf.data.readers.habits import Habits
from msdf.data.readers.headers import Row, column, known_names
from msdf.data.table import SAMPLE_ROWS, Table
from msdf.data.wording import count
from msdf.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")
# Such as _!_, ::, @@, <SEP> or a control character. Not what texts repeat: __, **, !! or ==.
_MARKER = re.compile(r"[\t\x01]|<[A-Za-z]*(?i:sep)>|(?!__|\*\*|!!|==)[_!|:;#$%^~*+=@]{2,}")


def read_delimited(text: TextSource, config: DataConfig, expected: Collection[str], habits: Habits) -> Table:
    notes = list(text.notes)
    if config.separator is None and habits.config.separator and _is_divided_as_trained(text, habits):
        # A file with commas is quoted in the usual way, whatever the training file did.
        quoting = config.quoting or (None if habits.config.separator == "," else habits.config.quoting)
        config = config.model_copy(update={"separator": habits.config.separator, "quoting": quoting})
        notes.append(
            f"Divided {text.name} at {config.separator!r}, as in training; set data.separator if that is wrong."
        )
    named_as_table = text.source.suffix in TABLE_SUFFIXES
    dialect = find_dialect(text, config)
    if dialect is None and named_as_table:
        _refuse_unknown_separator(text)
        raise UserError(
            f"{text.name} can be divided into columns in more than one way. "
            "Set data.separator, to none if each line is one text."
        )
    dialect = dialect or Dialect("")
    grid = _grid(text, dialect, config, expected, habits)
    if dialect.separator == " " and (words := _words_before_text(grid, config, expected)):
        dialect = Dialect(" ", words=words)
        grid = _grid(text, dialect, config, expected, habits)
        notes.append(f"In {text.name}, read all that follows a line's first {count(words, 'word')} as one column.")
    elif grid.width < 2 or not (config.separator or config.header or _has_columns(grid, named_as_table, expected)):
        # One column of a CSV file is quoted; lines of text are not.
        is_csv = config.separator is None and (named_as_table or (grid.header is not None and grid.width == 1))
        dialect = with_quoting("", config.quoting or ("double" if is_csv else "none"))
        grid = _grid(text, dialect, config, expected, habits)
        if config.separator is None:
            _refuse_unknown_separator(text)
        if grid.header is None:
            notes.append(f"Read {text.name} as one text a line; set data.separator if it has columns.")
    else:
        if config.separator is None and dialect.separator != "\t":  # which may be only the texts' own commas
            _refuse_unknown_separator(text, dialect.separator)
        if config.quoting is None and (remark := _unusual_quoting(dialect)):
            notes.append(f"In {text.name}, {remark}; set data.quoting if that is wrong.")
    return grid.table(_rows(text, dialect), notes)


def _first_rows(text: TextSource, dialect: Dialect) -> list[Row]:
    with text.preview() as preview:
        return list(islice(dialect.parse(text.lines(preview), text.name, strict=False), SAMPLE_ROWS))


def _is_divided_as_trained(text: TextSource, habits: Habits) -> bool:
    dialect = find_dialect(text, habits.config)
    return dialect is not None and habits.divides(_first_rows(text, dialect), dialect.separator)


def _grid(text: TextSource, dialect: Dialect, config: DataConfig, expected: Collection[str], habits: Habits) -> Grid:
    rows = _first_rows(text, dialect)
    header = habits.header_index(rows, config.header, expected)
    return Grid(text.name, rows, header, dialect.separator + " " * dialect.padded)


def _rows(text: TextSource, dialect: Dialect) -> Iterator[Row]:
    with text.open() as stream:
        yield from dialect.parse(text.lines(stream), text.name)


def _words_before_text(grid: Grid, config: DataConfig, expected: Collection[str]) -> int:
    """Where spaces divide both the columns and the text's own words, the number of columns before the text; else 0."""
    rows = [row for row in grid.first_rows if filled(row)]
    has_header = grid.header is not None and column(rows, 0).count(grid.header[0]) == 1
    is_quoted = len(set(map(len, grid.body))) == 1 and any(" " in cell for row in rows for cell in row)
    if has_header or is_quoted or not all(name.isdecimal() for name in expected):
        return 0
    others = [int(name) for name in (config.label, config.group, config.split) if name and name.isdecimal()]
    after_others = max(others, default=0) + 1
    words = max(set(map(int, expected)) - set(others), default=after_others)
    return words if after_others <= words < grid.width - 1 else 0


def _has_columns(grid: Grid, named_as_table: bool, expected: Collection[str]) -> bool:
    """Whether the separators divide columns, or are only the punctuation of one text a line."""
    header = grid.header
    if header and (known_names(header, expected) >= 2 or named_as_table):
        return True
    rows = [list(row) for row in dict.fromkeys(map(tuple, grid.body))]
    divided = [row for row in rows if len(row) > 1]
    spaced = grid.separator in (", ", "; ") or sum(row[1].startswith(" ") for row in divided) > len(divided) / 2
    if header and known_names(header, expected) and not (spaced or header[1].startswith(" ")):
        return True
    if not divided or len(divided) < min(0.8 * len(rows), max(len(rows) - 1, 2)):
        return False
    regular = Counter(map(len, divided)).most_common(1)[0][1] >= 0.8 * len(divided)
    if grid.separator == "\t" or (regular and not spaced and (header or (named_as_table and len(rows) >= 5))):
        return True
    # Texts that spill over leave only the first column in its place.
    columns = [filled(column(divided, position)) for position in range(grid.width if regular else 1)]
    return (len(rows) > 1 or named_as_table) and any(_holds_codes(cells, spaced) for cells in columns)


def _holds_codes(cells: list[str], spaced: bool) -> bool:
    """Labels, numbers or ids, as opposed to the first or last words of sentences."""
    if not cells:
        return False
    if spaced:
        single_words = all(len(cell.split()) == 1 for cell in cells)
        return holds_numbers(cells) or (single_words and len(set(cells)) > 1 and holds_categories(cells))
    return holds_categories(cells) or all(re.fullmatch(r"[\w.+-]+", cell, re.ASCII) for cell in cells)


def _refuse_unknown_separator(text: TextSource, found: str = "") -> None:
    """A run of symbols that nearly every line holds as often as the first is no part of the texts."""
    lines = list(dict.fromkeys(filled(column(_first_rows(text, Dialect("")), 0))))[:100]
    if len(lines) < 3:
        return
    for marker in _MARKER.findall(lines[0]):
        alike = sum(line.count(marker) == lines[0].count(marker) for line in lines)
        if alike >= 0.9 * len(lines) and not lines[0].startswith(marker) and not (found and found in marker):
            otherwise = repr(found) if found else "none for one text a line"
            raise UserError(
                f"The lines of {text.name} hold {marker!r}. If it separates columns, set data.separator={marker!r}; "
                f"if not, set data.separator to what does, such as {otherwise}."
            )


def _unusual_quoting(dialect: Dialect) -> str | None:
    if dialect.escape:
        return "a backslash was read as an escape"
    if dialect.quote == "'":
        return "single quotes were read as enclosing a cell"
    return "quotes were read as ordinary text" if not dialect.quote and len(dialect.separator) == 1 else None
