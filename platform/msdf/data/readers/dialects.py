"""How a delimited file separates and quotes its cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import clevercsv

from msdf.config.schema import DataConfig
from msdf.data.limits import MAX_LINE_CHARACTERS, MAX_TEXT_CHARACTERS
from msdf.data.readers.decoding import TextSource
from msdf.errors import UserError

_SEPARATORS = [",", "\t", ";", "|"]
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "none": "", "\\x01": "\x01"}
_NEVER_IN_TEXT = "\uffff"  # the csv module wants a delimiter even for one column
_SAMPLE_CHARACTERS = 24_000
_FALSE_LEADS = re.compile(r"[~`/@\x00\x80-\U0010ffff]")
_ESCAPED_QUOTE = re.compile(r'\\"[^",;|\t\n]')
_PADDED_QUOTE = re.compile(r'([,;]) +"')


@dataclass(frozen=True)
class Dialect:
    separator: str  # "" for one column
    quote: str = ""
    escape: str = ""
    padded: bool = False  # a space follows each separator
    words: int = 0  # the cells are a line's first so many words, and then the rest of it

    def parse(self, lines: Iterable[str], name: str, strict: bool = True) -> Iterator[list[str]]:
        if self.words:
            yield from (line.strip().split(None, self.words) for line in lines)
            return
        if not self.quote:
            bare = (line.removesuffix("\n") for line in lines)
            yield from (line.split(self.separator) if self.separator else [line] for line in bare)
            return
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
        # Strict, or one stray quote would silently swallow the rows after it.
        reader = csv.reader(
            lines,
            delimiter=self.separator or _NEVER_IN_TEXT,
            quotechar=self.quote,
            escapechar=self.escape or None,
            skipinitialspace=self.padded,
            strict=strict,
        )
        last_good_line = 0
        try:
            for row in reader:
                last_good_line = reader.line_num
                yield row
        except csv.Error as error:
            raise UserError(f"{name}, line {last_good_line + 1:,}: {_explain(error)}") from None


def find_dialect(text: TextSource, config: DataConfig) -> Dialect | None:
    """The dialect, or None where the file leaves it open."""
    given = None if config.separator is None else _SPELLED_OUT.get(config.separator.lower(), config.separator)
    if given is not None and len(given) > 1:
        return Dialect(given)
    if given is not None and (config.quoting or not given):
        return with_quoting(given, config.quoting or "none")
    sample = _telling_lines(text)
    if not sample.strip():
        return Dialect("")
    padded = _has_padded_quotes(sample)
    candidates = ["\t"] if text.source.suffix == ".tsv" and "\t" in sample else _SEPARATORS
    found = clevercsv.Detector().detect(_masked(sample, given, padded), [given] if given else candidates)
    if found and found.delimiter == "\t" and not found.escapechar and not config.quoting and _has_stray_pair(sample):
        return Dialect("\t")
    is_standard = found and found.delimiter and found.quotechar == '"' and not found.escapechar
    if '"' in sample and not is_standard and config.quoting in (None, "double"):
        for separator in [given] if given else candidates:
            if _parses_as_standard(text, separator):
                return with_quoting(separator, "double")
    if found is None:
        return with_quoting(given, "double") if given else None
    separator = given or found.delimiter or ""
    if config.quoting:
        return with_quoting(separator, config.quoting)
    if found.quotechar:
        return Dialect(separator, found.quotechar, found.escapechar or "", padded and separator in (",", ";"))
    # A pipe may bring its first quote after the preview.
    return with_quoting(separator, "none" if '"' in sample else "double")


def with_quoting(separator: str, quoting: str) -> Dialect:
    return Dialect(separator, "" if quoting == "none" else '"', "\\" if quoting == "backslash" else "")


def _parses_as_standard(text: TextSource, separator: str) -> bool:
    """Whether the whole file is a table by RFC 4180, with every quote in its place. CleverCSV doubts some that are."""
    edge = re.escape(separator)
    quoted = re.compile(rf'(?<![^{edge}])"[^"]*(?:""[^"]*)*"(?![^{edge}\n])')
    in_rows: Counter[int] = Counter()
    in_lines: Counter[int] = Counter()
    row, is_open = io.StringIO(), False
    with text.preview() as preview:
        for line in filter(str.strip, text.lines(preview)):
            in_lines[line.count(separator)] += 1
            row.write(line)
            is_open = is_open != line.count('"') % 2
            if not is_open or row.tell() > MAX_LINE_CHARACTERS:
                if '"' in (bare := quoted.sub("", row.getvalue())):
                    return False
                in_rows[bare.count(separator)] += 1
                row = io.StringIO()
    if "\n" in row.getvalue() or not in_rows:  # a pipe's preview may end inside a line
        return False
    ((usual, rows),) = in_rows.most_common(1)
    swallows_rows = len(in_lines) == 1 and in_lines.total() > in_rows.total() + is_open  # two stray quotes that pair up
    return usual > 0 and rows >= 0.9 * in_rows.total() and not swallows_rows


def _has_stray_pair(sample: str) -> bool:
    """Whether quotes open and close on lines that are each a whole row. As a cell, they would swallow those between."""
    lines = sample.split("\n")
    tabs = Counter(line.count("\t") for line in lines).most_common(1)[0][0]
    uneven = [line for line in lines if line.count('"') % 2]
    opens = {re.search(r'(^|\t)"[^"]*$', line) is not None for line in uneven}
    return tabs > 0 and opens == {True, False} and all(line.count("\t") == tabs for line in uneven)


def _has_padded_quotes(sample: str) -> bool:
    """As in a typed file: `label, "text"`."""
    first = re.search(r".*[,;].*", sample)
    return bool(first and not re.search(r"[,;]\S", re.sub('".*"', "x", first[0])) and _PADDED_QUOTE.search(sample))


def _masked(sample: str, separator: str | None, padded: bool) -> str:
    """The sample without what CleverCSV would mistake for quotes or escapes, or would fail to see as quotes."""
    if not _ESCAPED_QUOTE.search(sample):
        sample = sample.replace("\\", "x")
    if padded:
        sample = _PADDED_QUOTE.sub(r'\1"', sample)
    return _FALSE_LEADS.sub(lambda match: match[0] if match[0] == separator else "x", sample)


def _telling_lines(text: TextSource) -> str:
    """The first lines, and then those that hold a quote: no others can tell quoting from stray quotes."""
    with text.preview() as preview:
        lines = text.lines(preview)
        return _some(islice(lines, 100)) + _some(line for line in lines if '"' in line)


def _some(lines: Iterable[str]) -> str:
    taken, size = [], 0
    for line in lines:
        if len(line) > _SAMPLE_CHARACTERS:
            line = re.sub(r"[^,;|\t\"'\\\n]{20,}", "x", line)  # the shape of a long row is all that matters
        if len(line) <= 4 * _SAMPLE_CHARACTERS:
            taken.append(line)
        size += len(line)
        if size >= _SAMPLE_CHARACTERS and len(taken) >= 5:
            break
    return "".join(taken)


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
