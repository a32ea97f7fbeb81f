"""A model's reading settings apply only to files that look like its training file."""

import pandas as pd
import pytest

from msdf.config.schema import DataConfig
from msdf.data.rows import stream_texts
from msdf.data.table import ReadOptions
from msdf.errors import UserError
from tests.data.samples import ROWS, TEXTS, as_csv, load, numbered, streamed

LABELS = ("a", "question")
TRAINED = [
    ({"separator": "_!_"}, ["1"], "7_!_one, two_!_a\n8_!_three_!_a\n", ["one, two", "three"]),
    ({"separator": "_!_"}, ["1"], "7_!_no label\n", ["no label"]),
    ({"separator": "~"}, ["body"], "body~kind\none, two~a\n", ["one, two"]),
    ({"separator": "space"}, ["1"], 'a "one two"\nquestion "three four"\n', ["one two", "three four"]),
    ({"separator": ":"}, ["body"], "id:body\n1:one, two\n", ["one, two"]),
    ({"separator": "tab", "quoting": "none"}, ["0"], '"one"\ta\n"two"\ta\n', ['"one"', '"two"']),
    ({"encoding": "koi8-r"}, ["text"], "text,label\nда,a\n", ["да"]),
    ({"encoding": "gbk"}, ["text"], "text,label\n好,a\n", ["好"]),
    ({"header": True}, ["2024"], "2023,2024\na,one two\na,three four\n", ["one two", "three four"]),
    ({"header": False}, ["0"], "feedback,question\none two,a\nthree,a\n", ["feedback", "one two", "three"]),
]


def read(path, settings, columns, **given):
    options = ReadOptions(DataConfig(**given), columns, labels=LABELS, trained=DataConfig(**settings))
    return [text for chunk in stream_texts(path, options) for text in chunk]


@pytest.mark.parametrize(("settings", "columns", "content", "texts"), TRAINED)
def test_a_file_like_the_training_file_and_ordinary_ones(write, settings, columns, content, texts):
    assert read(write(content, "like.txt", settings.get("encoding", "utf-8")), settings, columns) == texts
    assert read(write(ROWS), settings, columns) == TEXTS
    assert read(write(as_csv(), encoding="utf-16"), settings, columns) == TEXTS
    lines = ["Note: it was good", "So: it was bad, and slow", "what a day"]
    assert read(write("\n".join(lines), "lines.txt"), settings, columns) == lines


def test_what_the_user_gives_goes_first(write):
    path = write("7_!_one\n8_!_two\n", "lines.txt")
    assert read(path, {"separator": "_!_"}, ["1"], separator="none") == ["7_!_one", "8_!_two"]


def test_the_trained_sheet_where_a_workbook_has_it(tmp_path):
    with pd.ExcelWriter(path := str(tmp_path / "book.xlsx")) as book:
        pd.DataFrame({"text": ["one"]}).to_excel(book, sheet_name="short", index=False)
        pd.DataFrame({"text": ["two", "three"]}).to_excel(book, sheet_name="long", index=False)
    assert read(path, {"sheet": "short"}, ["text"]) == ["one"]
    assert read(path, {"sheet": "other"}, ["text"]) == ["two", "three"]


@pytest.mark.parametrize("marker", ["_!_", "@@", "<SEP>", "\x01"])
@pytest.mark.parametrize("tail", ["", ",and more", ", and more"])
@pytest.mark.parametrize("name", ["rows.txt", "rows.csv"])
def test_an_unusual_separator_is_named_and_then_works_as_shown(write, marker, tail, name):
    lines = [f"{label}{marker}{text}{tail}\n" for text, label in numbered(30)]
    path, shown = write("".join([*lines[:9], "\n", *lines[9:]]), name), repr(marker)
    for reader in (load, streamed):
        with pytest.raises(UserError) as refusal:
            reader(path)
        assert f"set data.separator={shown}" in str(refusal.value)
    assert streamed(path, separator=shown[1:-1]) == [text + tail for text, _ in numbered(30)]


def test_symbols_inside_a_table_are_no_separator(write):
    rows = numbered(30, ("__label__a", "__label__b"), "**see** http://example.org now!!")
    assert streamed(write(as_csv(rows, None))) == [text for text, _ in rows]
    rows = numbered(30, stem="std::vector holds")
    assert streamed(write(rows)) == [text for text, _ in rows]
