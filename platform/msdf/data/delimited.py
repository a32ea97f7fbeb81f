"""CSV and its relatives, and files of one text a line."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import clevercsv

from msdf.config.schema import DataConfig
from msdf.data.columns import filled, holds_categories, holds_numbers
from msdf.data.grid import Grid, Row, column, find_header, known_names, names_all
from msdf.data.input_file import TextFile
from msdf.data.table import MAX_TEXT_CHARACTERS, SAMPLE_ROWS, ReadOptions, Table, count
from msdf.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")

_SEPARATORS = [",", "\t", ";", "|"]
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "none": "", "\\x01": "\x01"}
_PUNCTUATION = " ,;:-"  # separators that also occur in ordinary sentences
_SAMPLE_CHARACTERS = 24_000
# Symbols that CleverCSV would try as quotes or escapes.
_MISLEADING = re.compile(r"[~`/@\x00\x80-\U0010ffff]")
_ESCAPED_QUOTE = re.compile(r'\\"[^",;|\t\n]')
_PADDED_QUOTE = re.compile(r'([,;]) +"')
# A separator such as _!_, ::, <SEP> or a control character. Leaves out __, **, !! and ==, which texts repeat.
_MARKER = re.compile(r"[\t\x01]|<[A-Za-z]*(?i:sep)>|(?!__|\*\*|!!|==)[_!|:;#$%^~*+=@]{2,}")


@dataclass(frozen=True)
class Dialect:
    separator: str  # "" for one column
    quote: str = ""
    escape: str = ""
    padded: bool = False  # a space follows each separator
    words: int = 0  # split off this many words, and keep the rest of the line as one cell

    @classmethod
    def of(cls, separator: str, quoting: str) -> "Dialect":
        """`quoting` is a value of data.quoting."""
        return cls(separator, "" if quoting == "none" else '"', "\\" if quoting == "backslash" else "")

    def split(self, lines: Iterable[str], strict: bool) -> Iterator[Row]:
        if self.words:
            return (line.strip().split(None, self.words) for line in lines)
        separator = self.separator or "\uffff"  # a noncharacter, which divides nothing
        if not self.quote:
            return (line.removesuffix("\n").split(separator) for line in lines)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
        return csv.reader(
            lines,
            delimiter=separator,
            quotechar=self.quote,
            escapechar=self.escape or None,
            skipinitialspace=self.padded,
            strict=strict,
        )


def read_delimited(text: TextFile, options: ReadOptions) -> Table:
    def grid_for(dialect: Dialect) -> Grid:
        rows = _first_rows(text, dialect)
        return Grid(text.name, rows, find_header(rows, options), dialect.separator + " " * dialect.padded)

    config, trained, expected, notes = options.config, options.trained, options.expected_columns, list(text.notes)
    if config.separator is None and trained.separator and _fits_trained_separator(text, options):
        # A file with commas is taken to be standard CSV, however the training file was quoted.
        quoting = config.quoting or (None if trained.separator == "," else trained.quoting)
        config = config.model_copy(update={"separator": trained.separator, "quoting": quoting})
        notes.append(
            f"Divided {text.name} at {config.separator!r}, as in training; set data.separator if that is wrong."
        )
    named_as_table = text.file.suffix in TABLE_SUFFIXES
    dialect = _find_dialect(text, config)
    if dialect is None and named_as_table:
        _refuse_unknown_separator(text)
        raise UserError(
            f"{text.name} can be divided into columns in more than one way. "
            "Set data.separator, to none if each line is one text."
        )
    dialect = dialect or Dialect("")
    grid = grid_for(dialect)
    if dialect.separator == " " and (words := _words_before_text(grid, config, expected)):
        dialect = Dialect(" ", words=words)
        grid = grid_for(dialect)
        notes.append(f"In {text.name}, read all that follows a line's first {count(words, 'word')} as one column.")
    elif grid.width < 2 or not (config.separator or config.header or _has_columns(grid, named_as_table, expected)):
        # One column of a CSV file is quoted; lines of text are not.
        is_csv = config.separator is None and (named_as_table or (grid.header is not None and grid.width == 1))
        dialect = Dialect.of("", config.quoting or ("double" if is_csv else "none"))
        grid = grid_for(dialect)
        if config.separator is None:
            _refuse_unknown_separator(text)
        if grid.header is None:
            notes.append(f"Read {text.name} as one text a line; set data.separator if it has columns.")
    else:
        if config.separator is None and dialect.separator != "\t":  # it may be only the texts' own punctuation
            _refuse_unknown_separator(text, dialect.separator)
        if config.quoting is None and (remark := _unusual_quoting(dialect)):
            notes.append(f"In {text.name}, {remark}; set data.quoting if that is wrong.")
    return grid.table(_rows(text, dialect), notes)


def _rows(text: TextFile, dialect: Dialect, preview: bool = False) -> Iterator[Row]:
    # The full read is strict, or one stray quote would silently swallow the rows after it.
    reader, last_good_line = dialect.split(text.lines(preview), strict=not preview), 0
    try:
        for row in reader:
            last_good_line = getattr(reader, "line_num", 0)
            yield row
    except csv.Error as error:
        raise UserError(f"{text.name}, line {last_good_line + 1:,}: {_explain(error)}") from None


def _first_rows(text: TextFile, dialect: Dialect) -> list[Row]:
    return list(islice(_rows(text, dialect, preview=True), SAMPLE_ROWS))


def _find_dialect(text: TextFile, config: DataConfig) -> Dialect | None:
    """The user's settings, completed by CleverCSV. None if the file is ambiguous."""
    given = None if config.separator is None else _SPELLED_OUT.get(config.separator.lower(), config.separator)
    if given is not None and len(given) > 1:
        return Dialect(given)
    if given is not None and (config.quoting or not given):
        return Dialect.of(given, config.quoting or "none")
    sample = _sample(text)
    if not sample.strip():
        return Dialect("")
    separators = [given] if given else ["\t"] if text.file.suffix == ".tsv" and "\t" in sample else _SEPARATORS
    found = _ask_clevercsv(sample, separators)
    if found and found.separator == "\t" and not found.escape and not config.quoting and _has_stray_pair(sample):
        return Dialect("\t")
    said_standard = found and found.separator and found.quote == '"' and not found.escape
    if '"' in sample and not said_standard and config.quoting in (None, "double"):
        for separator in separators:
            if _is_standard_csv(text, separator):
                return Dialect.of(separator, "double")
    if found is None:
        return Dialect.of(given, "double") if given else None
    separator = given or found.separator
    if found.quote and not config.quoting:
        return replace(found, separator=separator)
    # With no quote in sight, assume standard CSV: a pipe may bring its first quote after the preview.
    return Dialect.of(separator, config.quoting or ("none" if '"' in sample else "double"))


def _sample(text: TextFile) -> str:
    """The first lines, and then lines with a quote, since only those show how the file is quoted."""
    lines = text.lines(preview=True)
    return _up_to_sample_size(islice(lines, 100)) + _up_to_sample_size(line for line in lines if '"' in line)


def _up_to_sample_size(lines: Iterable[str]) -> str:
    taken, size = [], 0
    for line in lines:
        if len(line) > _SAMPLE_CHARACTERS:
            line = re.sub(r"[^,;|\t\"'\\\n]{20,}", "x", line)  # keep only a long row's separators and quotes
        if len(line) <= 4 * _SAMPLE_CHARACTERS:
            taken.append(line)
        size += len(line)
        if size >= _SAMPLE_CHARACTERS and len(taken) >= 5:
            break
    return "".join(taken)


def _ask_clevercsv(sample: str, separators: list[str]) -> Dialect | None:
    # CleverCSV does not see a quote that follows a space, as in `label, "text"`.
    first_row = re.search(r".*[,;].*", sample)
    always_spaced = first_row is not None and not re.search(r"[,;]\S", re.sub('".*"', "x", first_row[0]))
    padded = always_spaced and _PADDED_QUOTE.search(sample) is not None
    if padded:
        sample = _PADDED_QUOTE.sub(r'\1"', sample)
    if not _ESCAPED_QUOTE.search(sample):
        sample = sample.replace("\\", "x")
    sample = _MISLEADING.sub(lambda match: match[0] if match[0] in separators else "x", sample)
    if (found := clevercsv.Detector().detect(sample, separators)) is None:
        return None
    separator = found.delimiter or ""
    return Dialect(separator, found.quotechar or "", found.escapechar or "", padded and separator in (",", ";"))


def _is_standard_csv(text: TextFile, separator: str) -> bool:
    """Whether the whole file is a table by RFC 4180. CleverCSV misjudges some that are."""
    inner = f'[^{re.escape(separator)}"\n]'
    stray_quote = re.compile(f'(?<={inner})"{inner}')  # which the csv module would allow
    line_widths: Counter[int] = Counter()
    for line in filter(str.strip, text.lines(preview=True)):
        if stray_quote.search(line):
            return False
        line_widths[line.count(separator)] += 1
    widths: Counter[int] = Counter()
    lines = text.lines(preview=True)
    try:
        widths.update(len(row) for row in Dialect.of(separator, "double").split(lines, strict=True) if row)
    except csv.Error:
        if not text.file.preview_is_partial or any(lines):  # a pipe's preview may end inside a quoted cell
            return False
    if len(line_widths) == 1 and widths.total() < line_widths.total() - text.file.preview_is_partial:
        return False  # every line is a complete row, and two stray quotes would merge some
    return any(width > 1 and rows >= 0.9 * widths.total() for width, rows in widths.items())


def _has_stray_pair(sample: str) -> bool:
    """Whether a quote opens in one complete TSV row and closes in another. As quoting, it would merge those rows."""
    lines = sample.split("\n")
    tabs = Counter(line.count("\t") for line in lines).most_common(1)[0][0]
    uneven = [line for line in lines if line.count('"') % 2]
    opens = {re.search(r'(^|\t)"[^"]*$', line) is not None for line in uneven}
    return tabs > 0 and opens == {True, False} and all(line.count("\t") == tabs for line in uneven)


def _fits_trained_separator(text: TextFile, options: ReadOptions) -> bool:
    if (dialect := _find_dialect(text, options.trained)) is None:
        return False
    rows = [row for row in _first_rows(text, dialect) if filled(row)]
    divided = [row for row in rows if len(row) > 1]
    if len(divided) <= len(rows) / 2:
        return False
    for position in range(len(divided[-1])):
        if sum(cell.strip() in options.labels for cell in column(divided, position)) > len(divided) / 2:
            return True
    is_punctuation = not dialect.separator.strip(_PUNCTUATION)
    return len(rows[0]) > 1 and (not is_punctuation or names_all(rows[0], options.text_columns))


def _words_before_text(grid: Grid, config: DataConfig, expected: Collection[str]) -> int:
    """The number of columns before an unquoted text, as in `PRICE how much is it`; 0 for any other layout."""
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
    # In rows of uneven length, only the first column can be trusted.
    columns = [filled(column(divided, position)) for position in range(grid.width if regular else 1)]
    return (len(rows) > 1 or named_as_table) and any(_holds_codes(cells, spaced) for cells in columns)


def _holds_codes(cells: list[str], spaced: bool) -> bool:
    """Whether the cells are labels, numbers or ids, and not pieces of sentences."""
    if not cells:
        return False
    if spaced:
        single_words = all(len(cell.split()) == 1 for cell in cells)
        return holds_numbers(cells) or (single_words and len(set(cells)) > 1 and holds_categories(cells))
    return holds_categories(cells) or all(re.fullmatch(r"[\w.+-]+", cell, re.ASCII) for cell in cells)


def _refuse_unknown_separator(text: TextFile, found: str = "") -> None:
    """Stop if nearly every line holds the same run of symbols equally often: it is probably the separator."""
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


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"a cell is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters. "
            "Shorten it, or close the quote that opens it."
        )
    return (
        "a quote opens a cell and does not close at the cell's end. Close it, and double any quote inside the cell; "
        "or set data.quoting=none if quotes in this file are ordinary text."
    )
