import csv
import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from msdf.data import json_rows
from msdf.data.table import MAX_TEXT_CHARACTERS
from msdf.errors import UserError
from tests.data.samples import ROWS, TEXTS, as_csv, load, noted, numbered, pairs, streamed

RECORDS = [{"text": text, "label": label} for text, label in ROWS]
COLUMNS = {"text": TEXTS, "label": [label for _, label in ROWS]}

SAME_AS_CLEAN = {
    "bom.csv": as_csv().encode("utf-8-sig"),
    "utf16.csv": as_csv(delimiter="\t").encode("utf-16"),
    "cp1252.csv": as_csv().encode("cp1252"),
    "semicolons.csv": as_csv(delimiter=";"),
    "pipes.txt": as_csv(delimiter="|"),
    "crlf.csv": as_csv().replace("\n", "\r\n"),
    "cr.csv": as_csv().replace("\n", "\r"),
    "all-quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "backslashes.csv": as_csv(doublequote=False, escapechar="\\"),
    "padded.csv": "label, text\n" + "".join('{}, "{}"\n'.format(y, x.replace('"', '""')) for x, y in ROWS),
    "blank-rows.csv": "\n" + as_csv(ROWS[:9]) + "\n,\n  \n" + as_csv(ROWS[9:], None) + "\n\n",
    "title.csv": "Reviews, March\nExported by Ann\n\n" + as_csv(),
    "title-no-header.csv": "Reviews of March\n\n" + as_csv(header=None),
    "sep-line.csv": "sep=;\n" + as_csv(delimiter=";"),
    "joined.csv": as_csv(ROWS[:9]) + "\ufeff" + as_csv(ROWS[9:]),
    "header-case.csv": as_csv(header=(" Text", "LABEL ")),
    "own-names.csv": as_csv(header=("Satz", "Klasse")),
    "no-header": as_csv([(y, x) for x, y in ROWS], None, delimiter="\t"),
    "pandas.csv": as_csv([(index, *row) for index, row in enumerate(ROWS)], ("", "text", "label")),
    "numbered.csv": as_csv(header=(0, 1)),
    "empty-columns.csv": as_csv([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "floats.csv": as_csv([(x, f" {y}.0 ") for x, y in ROWS]),
    "exponents.csv": as_csv([(x, f"{y:.18e}") for x, y in ROWS]),
    "decomposed.csv": as_csv().replace("é", "e\u0301"),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines-no-suffix": "\n".join(map(json.dumps, RECORDS)),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "pairs.json": json.dumps(ROWS),
    "pairs.jsonl": "\n".join(map(json.dumps, ROWS)),
    "one-label-lists.json": json.dumps([{"text": x, "label": [y]} for x, y in ROWS]),
}


def test_the_clean_file_keeps_every_text_and_label(clean):
    assert sorted(pairs(clean)) == sorted((text, str(label)) for text, label in ROWS)
    assert (clean.report.read, clean.report.labels, clean.report.dropped) == (40, {"0": 20, "1": 20}, {})


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_another_form_gives_the_clean_result(name, write, clean):
    path = write(SAME_AS_CLEAN[name], name)
    corpus = load(path)
    assert (corpus.fingerprint, corpus.report.read) == (clean.fingerprint, 40)
    assert streamed(path, corpus.report.text_columns) == TEXTS


def test_parquet(tmp_path, clean):
    pq.write_table(pa.table({**COLUMNS, "label": [float(y) for y in COLUMNS["label"]]}), tmp_path / "rows")
    assert load(str(tmp_path / "rows")).fingerprint == clean.fingerprint


def test_a_workbook_gives_its_longest_sheet_or_the_named_one(tmp_path, clean):
    book, path = openpyxl.Workbook(), str(tmp_path / "rows.xlsx")
    for row in [("text", "label"), *numbered(10)]:
        book.active.append(row)
    sheet = book.create_sheet("All")
    for row in [("Reviews",), (), ("Text", "Label"), *ROWS]:
        sheet.append((None, *row))
    book.save(path)
    assert load(path).fingerprint == clean.fingerprint
    assert noted(load(path), "longest sheet")
    assert load(path, sheet="Sheet").report.read == 10
    with pytest.raises(UserError, match="Did you mean 'All'"):
        load(path, sheet="Al")


def test_gbk(write):
    rows = numbered(30, ("好评", "差评"), "送餐很快，味道不错，下次还会再来")
    corpus = load(write(as_csv(rows, ("评论", "标签")), encoding="gbk"))
    assert sorted(pairs(corpus)) == sorted(rows)
    assert noted(corpus, "data.encoding")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_and_a_quote_far_into_the_file(write, encoding):
    last = 'The café served crème brûlée, "très" good'
    assert streamed(write(as_csv([*numbered(15_000), (last, "a")]), encoding=encoding))[-1] == last


def test_stray_quotes_swallow_no_rows(write):
    rows = [*numbered(150), ('"Open and never closed', "a"), *numbered(5, stem="more"), ('a 5" disk', "b")]
    assert streamed(write("".join(f"{y}\t{x}\n" for x, y in rows), "rows.txt")) == [x for x, _ in rows]


def test_a_last_text_that_spills_over_is_joined_again(write):
    corpus = load(write("v1,v2,,\n" + "".join(f"{y},{x},,\n" for x, y in numbered(20)) + "a,one, two,three\n"))
    assert ("one, two,three", "a") in pairs(corpus)
    assert noted(corpus, "joined again")


def test_a_separator_of_several_characters(write):
    path = write("".join(f"{y}_!_{x}, too!\n" for x, y in numbered(20)), "rows.txt")
    with pytest.raises(UserError, match="separator='_!_'"):
        streamed(path)
    assert ("text number 0, too!", "a") in pairs(load(path, separator="_!_"))


@pytest.mark.parametrize("block", [1, 7, 64])
def test_json_is_the_same_wherever_the_blocks_end(write, monkeypatch, block):
    monkeypatch.setattr(json_rows, "_BLOCK_CHARACTERS", block)
    assert streamed(write(SAME_AS_CLEAN["array.json"], "a.json")) == TEXTS
    assert streamed(write(SAME_AS_CLEAN["lines.jsonl"], "a.jsonl")) == TEXTS


REFUSED = {
    "empty.csv": ("", {}, "no data rows"),
    "header.csv": ("text,label\n", {}, "no data rows"),
    "unquoted.csv": (as_csv(numbered(20)) + "one, two,a\n", {}, "row 22, has 3 cells"),
    "unclosed.csv": (as_csv(numbered(20)) + '"one,a\n"two",b\n', {"quoting": "double"}, "line 22: a quote opens"),
    "latin.csv": (as_csv().encode("cp1252"), {"encoding": "utf-8"}, "not utf-8 throughout"),
    "codec.csv": (as_csv(), {"encoding": "utf-9"}, "not an encoding"),
    "long.csv": (as_csv([*ROWS, ("x" * (MAX_TEXT_CHARACTERS + 1), 0)]), {}, "limit of 1,000,000"),
    "long.json": (json.dumps([*ROWS, ("x" * (MAX_TEXT_CHARACTERS + 1), 0)]), {}, "row 41.*limit of 1,000,000"),
    "broken.jsonl": ('{"text": "a", "label": 1}\n{"text": "b" "label": 0}\n', {}, "line 2, is not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], {}, "not valid JSON"),
    "rows.csv.gz": (gzip.compress(b"text,label\n"), {}, "no data rows"),
    "cut.parquet": (b"PAR1\x15\x04", {}, "not a whole Parquet"),
    "cut.xlsx": (b"PK\x03\x04\x00\x00", {}, "not a workbook"),
    "picture.png": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), {}, "is not text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, write):
    content, settings, cause = REFUSED[name]
    with pytest.raises(UserError, match=cause):
        load(write(content, name), **settings)
