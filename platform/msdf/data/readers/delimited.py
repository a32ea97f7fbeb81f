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
from msdf.data.readers.headers import Row, column, find_header, known_names
from msdf.data.table import SAMPLE_ROWS, Table
from msdf.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")


def read_delimited(text: TextSource, config: DataConfig, expected: Collection[str]) -> Table:
    notes = list(text.notes)
    named_as_table = text.source.suffix in TABLE_SUFFIXES
    dialect = find_dialect(text, config)
    if dialect is None and named_as_table:
        raise UserError(
            f"{text.name} can be divided into columns in more than one way. "
            "Set data.separator, to none if each line is one text."
        )
    dialect = dialect or Dialect("")
    grid = _grid(text, dialect, config, expected)
    if grid.width < 2 or not (config.separator or config.header or _has_columns(grid, named_as_table, expected)):
        # One column of a CSV file is quoted; lines of text are not.
        is_csv = config.separator is None and (named_as_table or (grid.header is not None and grid.width == 1))
        dialect = with_quoting("", config.quoting or ("double" if is_csv else "none"))
        grid = _grid(text, dialect, config, expected)
        if config.separator is None:
            _refuse_unknown_separator(grid)
        if grid.header is None:
            notes.append(f"Read {text.name} as one text a line; set data.separator if it has columns.")
    elif config.quoting is None and (remark := _unusual_quoting(dialect)):
        notes.append(f"In {text.name}, {remark}; set data.quoting if that is wrong.")
    return grid.table(_rows(text, dialect), notes)


def _grid(text: TextSource, dialect: Dialect, config: DataConfig, expected: Collection[str]) -> Grid:
    with text.preview() as preview:
        rows = list(islice(dialect.parse(text.lines(preview), text.name, strict=False), SAMPLE_ROWS))
    return Grid(text.name, rows, find_header(rows, config.header, expected), dialect.separator + " " * dialect.padded)


def _rows(text: TextSource, dialect: Dialect) -> Iterator[Row]:
    with text.open() as stream:
        yield from dialect.parse(text.lines(stream), text.name)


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


def _refuse_unknown_separator(grid: Grid) -> None:
    """A run of symbols that every line holds equally often is no part of the texts."""
    lines = list(dict.fromkeys(row[0] for row in grid.body))[:100]
    if len(lines) < 3:
        return
    for marker in re.findall(r"\t|[_!|:;#$%^~*+=@]*[_|:#$^~][_!|:;#$%^~*+=@]+", lines[0].strip()):
        if len({line.strip().count(marker) for line in lines}) == 1 and not lines[0].startswith(marker):
            raise UserError(
                f"Every line of {grid.name} holds {marker!r}. If it separates columns, set data.separator={marker!r}; "
                "if each line is one text, set data.separator=none."
            )


def _unusual_quoting(dialect: Dialect) -> str | None:
    if dialect.escape:
        return "a backslash was read as an escape"
    if dialect.quote == "'":
        return "single quotes were read as enclosing a cell"
    return "quotes were read as ordinary text" if not dialect.quote and len(dialect.separator) == 1 else None
