import io
import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from msdf.config.schema import DataConfig
from msdf.data.rows import stream_texts
from msdf.data.table import ReadOptions, clean_text
from msdf.errors import UserError
from tests.data.samples import ROWS, TEXTS, as_csv, load, numbered, streamed


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        return stream

    return pipe


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["great food, fast delivery"],
        ["good, and quick", "bad, and slow", "fine, I think"],
        ["first", "", "one, two, three", "", '"Quoted" start', 'an "open quote', ""],
        ["好吃,很快", "难吃,很慢"],
        ["It cost 1,000"],
        ["[urgent] call me", "{sigh}"],
        ["hello, question"],
        [f"Visit {index}, tasty" for index in range(30)],
        ["the same, again"] * 30,
    ],
)
def test_one_text_a_line(lines, write, pipe):
    content = "".join(f"{line}\n" for line in lines)
    pipe(content)
    assert streamed(write(content, "texts.txt"), ["review"]) == streamed(None, ["0"]) == lines


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\n"one, two"\n\n""\nthree, four\n', ["one, two", "", "", "three, four"]),
        ('text\n"one, two"\n', ["one, two"]),
        ("id,text\n1,one\n2,\n3,null\n", ["one", "", "null"]),
        ("text,label\n", []),
        ("good film,pos\nbad film,neg\n", ["good film", "bad film"]),
        ('{"text": "one"}\n{"text": null}\n{}\n', ["one", "", ""]),
        ('{"text": "only"}', ["only"]),
        ('["one", "", "text"]', ["one", "", "text"]),
        ("[]", []),
    ],
)
def test_one_text_for_each_row(content, texts, pipe):
    pipe(content)
    assert streamed("-") == texts


def test_the_given_columns_then_the_trained_ones_then_the_obvious(write):
    path = write("title,body,text\nA,B,C\n")
    assert streamed(path, ["title", "body"], text="body") == ["B"]
    assert streamed(path, ["Title", "body"]) == ["A\ufdd1B"]
    assert streamed(path, ["review"]) == streamed(path, ["0"]) == ["C"]
    with pytest.raises(UserError, match="no column 'review'"):
        streamed(path, text="review")


def test_a_trained_position_is_not_taken_for_the_label(write):
    rows = numbered(10)
    assert streamed(write(as_csv([(y, x) for x, y in rows], None)), ["0"]) == [x for x, _ in rows]


def test_a_trained_position_holds_beside_a_longer_column(write):
    rows = [(f"word{index}", f"A longer description {index}", index % 2) for index in range(30)]
    assert streamed(write(as_csv(rows, None)), ["0"]) == [row[0] for row in rows]


def test_texts_are_those_of_the_test_split(write):
    texts = [" padded\u3000", "", "two\r\nlines", "e\u0301", "\x1cnull"]
    test = write(json.dumps([{"text": text, "label": 0} for text in texts]), "test.json")
    assert streamed(test) == load(write(ROWS), test=test).test.texts.to_pylist() == list(map(clean_text, texts))


def test_parquet_through_a_pipe(pipe):
    pq.write_table(pa.table({"text": TEXTS}), written := io.BytesIO())
    pipe(written.getvalue())
    assert streamed(None) == TEXTS


@pytest.mark.parametrize("form", ["csv", "json"])
def test_the_first_chunk_comes_before_a_pipe_is_read_to_its_end(pipe, form):
    rows = [*numbered(20_000, stem="word " * 20), ('café, "late"', "a")]
    stream = pipe(as_csv(rows) if form == "csv" else json.dumps(rows))
    chunks = stream_texts(None, ReadOptions(DataConfig()))
    first = next(chunks)
    assert stream.tell() < len(stream.getvalue()) / 2
    assert first + [text for chunk in chunks for text in chunk] == [text for text, _ in rows]


def test_guesses_and_skips_are_told(write):
    notes = []
    list(stream_texts(write("id,review\n1,one\n\n2,two\n"), ReadOptions(DataConfig()), on_note=notes.append))
    assert "'review'" in notes[0]
    assert "1 blank row" in notes[1]


def test_a_row_that_ends_before_its_text_is_kept_and_told(write):
    notes = []
    chunks = stream_texts(write("id,text\n1,one\n2,two\nend\n"), ReadOptions(DataConfig()), on_note=notes.append)
    assert list(chunks) == [["one", "two", ""]]
    assert "1 row of" in notes[-1]


def test_a_pipe_whose_preview_ends_inside_a_quoted_cell(pipe, monkeypatch):
    rows = [(f'"{text}" \\, and\nmore', label) for text, label in numbered(60)]
    content = as_csv(rows)
    monkeypatch.setattr("msdf.data.input_file._PIPE_PREVIEW_BYTES", content.index("more", 1000) + 2)
    pipe(content)
    assert streamed(None) == [text for text, _ in rows]


def test_a_pipe_given_by_its_path():
    reading, writing = os.pipe()
    os.write(writing, as_csv().encode())
    os.close(writing)
    assert streamed(f"/dev/fd/{reading}") == TEXTS
    os.close(reading)
