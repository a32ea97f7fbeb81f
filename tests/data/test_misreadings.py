"""Files that could be misread without a word: each gives the right rows, or a message that names the cause."""

import csv
import gzip
import json
import random
from pathlib import Path

import openpyxl
import pytest

import msdf
from msdf.config.schema import DataConfig
from msdf.data.corpus import load_labelled
from msdf.data.table import ReadOptions
from msdf.marks import COLUMN_MARK
from msdf.tasks.classification import Classification
from tests.data.samples import ROWS, as_csv, load, noted, numbered, pairs, streamed


@pytest.fixture
def check(encoder):
    return lambda train, **data: msdf.check(data={"train": train, **data}, model={"encoder": encoder})["data"]


def said(report, words):
    return any(words in note for note in report["notes"])


def marked(marks, header=("text", "label", "split")):
    return as_csv([(*row, mark) for row, mark in zip(numbered(len(marks)), marks, strict=True)], header)


def test_a_folders_files_are_read_as_when_they_are_named(datasets, check, write, tmp_path):
    rows = numbered(30)
    rows[4], rows[9] = ('"an open quote', "a"), ('a disk of 5"', "b")
    content = "Cafe, March\n\ntext\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    named = write(content, "set/cafe_train.tsv")
    assert check(tmp_path / "set")["read"] == 30
    assert sorted(pairs(load(str(tmp_path / "set")))) == sorted(rows)
    assert load(str(tmp_path / "set")).fingerprint == load(named).fingerprint


def test_the_files_of_one_split_are_joined_whatever_their_form(datasets, write, tmp_path, clean):
    write(ROWS[:10], "set/train/0.csv")
    write(as_csv([(y, x) for x, y in ROWS[10:20]], ("Label", "Text"), delimiter=";"), "set/train/1.csv", "utf-16")
    write("", "set/train/2.csv")
    write(as_csv(ROWS[20:30], None), "set/train/3.csv")
    for rows in (numbered(10), ROWS[30:]):  # an archive that has changed is unpacked again
        write(gzip.compress(as_csv(rows).encode()), "set/train/4.csv.gz")
        corpus = load(str(tmp_path / "set"))
    assert corpus.fingerprint == clean.fingerprint
    write(as_csv(numbered(9), ("text", "topic")), "set/train/5.csv")
    with pytest.raises(msdf.UserError, match=r"5\.csv would be one split, but their columns differ"):
        load(str(tmp_path / "set"))


def test_a_card_that_says_how_to_read_the_files_is_obeyed(datasets, write, tmp_path, clean):
    write(as_csv(header=None, delimiter="#"), "set/rows.csv")
    write("---\nconfigs:\n- {config_name: a, data_files: rows.csv, sep: '#', names: [text, y]}\n---\n", "set/README.md")
    assert load(str(tmp_path / "set")).fingerprint == clean.fingerprint


@pytest.mark.parametrize("train", ["train.csv", "cafe_train.csv"])
def test_a_file_that_is_not_read_is_named(datasets, check, write, tmp_path, train):
    write(numbered(30), f"set/{train}")
    write("About the data", "set/README.md")
    other = write(numbered(6, stem="held out"), "set/more/held_out.csv")
    assert said(check(tmp_path / "set"), f"Did not read 1 file in {tmp_path / 'set'}: 'more/held_out.csv'.")
    assert not said(check(tmp_path / "set", test=other), "Did not read")


@pytest.mark.parametrize("settings", [{}, {"label": 0}, {"label": 0, "text": 1}])
@pytest.mark.parametrize("stem", ["which review is", '"Quoted"  and, it\'s "open'])
def test_a_label_and_then_words(write, stem, settings):
    rows = [(text + " too" * (index % 3), label) for index, (text, label) in enumerate(numbered(30, stem=stem))]
    path = write("".join(f"{label} {text}\n" for text, label in rows), "rows.txt")
    corpus = load(path, separator="space", **settings)
    assert sorted(pairs(corpus)) == sorted(rows)
    assert streamed(path, corpus.report.text_columns, separator="space") == [text for text, _ in rows]


@pytest.mark.parametrize(("line", "label"), [("{id} {label} {text}\n", 1), ('{label} "{text}" {id}\n', 0)])
def test_more_columns_between_spaces(write, line, label):
    content = "".join(line.format(id=index, text=x, label=y) for index, (x, y) in enumerate(numbered(30)))
    assert sorted(pairs(load(write(content, "rows.txt"), separator="space", label=label))) == sorted(numbered(30))


DOUBTFUL = [
    (["0.2", "0.4", "1", "3.75", "unsure"], "decimal scores"),
    (["-0,5", "0,25", "2,75"], "decimal scores"),
    (["1.1", "1.2", "1.3", "1.10", "2.1", "2.2"], "decimal scores"),
    (["038.9", "250.01", "401.9", "428.1", "486.1", "584.9"], "decimal scores"),
    (["1", "4", "1,2", "1,3", "3,4", "4,5"], "decimal scores"),
    (["food", "staff", "food#staff"], "multi-label"),
    (["food", "staff", "food staff"], "multi-label"),
    (["food", "staff", "food,price"], "multi-label"),
    (["food", "staff", "price, staff"], "multi-label"),
    (["food|price", "price|staff"], "multi-label"),
    (["food", "staff", "food price", "staff price"], "multi-label"),
    (["food price", "food staff", "price staff"], "multi-label"),
]


@pytest.mark.parametrize(("labels", "cause"), DOUBTFUL)
def test_scores_and_joined_tags_are_classes_only_if_the_user_says_so(check, write, labels, cause):
    path = write(numbered(36, labels))
    with pytest.raises(msdf.UserError, match=f"{cause}.*data.task=classification"):
        check(path)
    assert set(check(path, task="classification")["labels"]) == set(labels)
    assert len(load_labelled(path, ReadOptions(DataConfig()), Classification(labels))[0]) == 36


@pytest.mark.parametrize(
    "labels",
    [
        ["Sci/Tech", "World", "Health & Fitness", "Health", "Fitness"],
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["true", "mostly true", "half true", "false", "mostly false"],
        ["agree", "strongly agree", "disagree", "strongly disagree", "neither agree nor disagree"],
        ["C", "C#", "F#", "C++", "C#/.NET"],
        ["science", "fiction", "science fiction", "true crime"],
        ["sport|golf", "sport|judo", "art|film"],
        ["Yes", "Yes, twice", "No"],
        ["card", "card lost", "lost parcel", "new pin"],
        ["1.0", "2.0", "3.0"],
        ["0", "0.5", "1"],
    ],
)
def test_ordinary_class_names_raise_no_doubt(write, labels):
    assert len(load(write(numbered(40, labels))).labels) == len(labels)


@pytest.mark.parametrize("header", [("text", "kind", "Split"), ("text", "kind", "whence"), None])
def test_a_split_column_gives_the_splits(check, write, header):
    path = write(marked(["train"] * 20 + ["Dev"] * 4 + ["TEST "] * 6, header))
    report, corpus = check(path), load(path)
    assert (report["read"], report["labels"], report["dropped"]) == (30, {"a": 15, "b": 15}, {})
    assert report["splits"] == {"train": 20, "validation": 4, "test": 6}
    assert pairs(corpus) == numbered(30)
    assert load(path, split="none").fingerprint == load(write(numbered(30), "plain.csv")).fingerprint


def test_marked_rows_are_never_trained_on(check, write):
    path = write(marked(["train"] * 20 + ["test"] * 6 + ["spare", ""]))
    assert check(path)["splits"] == {"train": 18, "validation": 2, "test": 6}
    for settings in ({"test_share": 0}, {"test": write(numbered(4, stem="other"), "test.csv")}):
        report = check(path, **settings)
        assert (report["splits"]["train"], report["dropped"]) == (18, {"marked test": 6, "no split": 2})
    with pytest.raises(msdf.UserError, match="No row is marked train"):
        check(write(marked([0, 1, 2] * 9)), split="split")


def test_test_rows_of_a_split_column_may_have_no_labels(write):
    content = marked(["train"] * 20) + "one more,,test\n"
    test = load(write(content)).test
    assert (test.texts.to_pylist(), test.labels) == (["one more"], None)


def test_a_file_that_is_one_split_is_divided_as_any_other(write):
    assert load(write(marked(["test"] * 30))).fingerprint == load(write(numbered(30), "plain.csv")).fingerprint


@pytest.mark.parametrize("name", ["split", "Fold", "id"])
def test_bookkeeping_is_never_the_label(check, write, name):
    assert check(write(marked([0, 1, 2] * 10, ("text", "mood", name))))["label_column"] == "mood"
    with pytest.raises(msdf.UserError, match="no column of labels"):
        check(write(as_csv(numbered(30, (0, 1)), ("text", name))))


def test_labels_that_an_annotator_did_not_accept_are_dropped_and_counted(check, write):
    answers = ["accept"] * 24 + ["reject"] * 5 + ["Ignore "]
    records = [{"text": x, "label": y, "answer": answer} for (x, y), answer in zip(numbered(30), answers, strict=True)]
    path = write("\n".join(map(json.dumps, records)), "rows.jsonl")
    report = check(path)
    assert (report["read"], report["labels"], report["dropped"]) == (30, {"a": 12, "b": 12}, {"not accepted": 6})
    assert check(path, label="answer")["labels"] == {"accept": 24, "Ignore": 1, "reject": 5}
    assert len(streamed(path)) == 30


@pytest.mark.parametrize(
    "more",
    [
        [("How was the soup?", "Pick a mood"), ('{"ImportId":"QID7"}', '{"ImportId":"QID9"}')],
        [("", ""), ("Open-Ended Response", "Response")],
    ],
)
def test_a_surveys_further_header_rows_are_skipped(write, clean, more):
    assert load(write(as_csv([*more, *ROWS], ("Q7", "Q9")))).fingerprint == clean.fingerprint


def test_an_unknown_second_header_row_is_named(write):
    assert noted(load(write([("How was the soup?", "Pick a mood"), *ROWS])), "Only data row 1 of")


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_csv_module_writes_is_read_back(write, seed):
    draw = random.Random(seed)
    words = ["soup", "it's", "'hot'", '"cold"', '5"', "a,b", "c;d", "e|f", "\\", '\\"', "=1+1", "<b>", "x\ny", "$a_{1$"]
    labels = draw.choice([["a", "b"], ['=F("x") \\y', "<i>z</i>"]])
    rows = [(" ".join(draw.choices(words, k=draw.randint(1, 6))) + f" {n}", labels[n % 2]) for n in range(40)]
    content = as_csv(rows, delimiter=draw.choice(",;\t"), quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    assert sorted(pairs(load(write(content)))) == sorted(rows)


def test_text_columns_are_marked_apart_where_both_have_words(write):
    rows = [(f" cafe\u0301 {n}", "" if n % 2 else " de\u0301ja\u0300\r\nvu ", n // 2 % 2) for n in range(40)]
    path = write(as_csv(rows, ("one", "two", "label")))
    for setting, mark in {"share": COLUMN_MARK, "start": " "}.items():
        texts = {text for text, _ in pairs(load(path, text=["one", "two"], long_columns=setting))}
        assert texts == {f"café {n}" + ("" if n % 2 else f"{mark}déjà\nvu") for n in range(40)}


@pytest.mark.parametrize("depth", [700, 5000])
@pytest.mark.parametrize(("opens", "closes"), [("[", "]"), ('{"a":', "}")])
def test_deeply_nested_json_is_refused(check, write, depth, opens, closes):
    content = '{"text": "a", "label": 1}\n{"text": "b", "label": ' + opens * depth + "1" + closes * depth + "}"
    with pytest.raises(msdf.UserError, match="line 2, is nested deeper than the limit"):
        check(write(content, "rows.jsonl"))


def test_lists_within_lists_do_not_grow_without_end(check, write):
    records = [{"text": x, "label": y, "tree": json.loads("[1," * 60 + "1" + "]" * 60)} for x, y in numbered(20)]
    assert check(write(json.dumps(records), "rows.json"))["read"] == 20


@pytest.mark.parametrize("cell", ["XFD1048576", "CV1000000"])
def test_a_stray_cell_far_from_the_table_is_named(check, tmp_path, cell):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    for sheet in (book.active, book.create_sheet("Tidy")):
        for row in [("text", "label"), *numbered(40)]:
            sheet.append(row)
    book.active[cell] = "x"
    book["Tidy"][cell].number_format = "0.00"  # an empty cell with a style costs nothing
    book.save(path)
    with pytest.raises(msdf.UserError, match=f"as far as cell {cell}"):
        check(path)
    assert check(path, sheet="Tidy")["read"] == 40


RESPELLINGS = [
    str.upper,
    lambda text: text.replace(" ", "  "),
    lambda text: text.replace(" ", "\u00a0\t"),
    lambda text: text.replace(" ", "\u200b \n") + "\ufeff",
    lambda text: text.replace(",", " , ").replace("汤", " 汤 "),
    lambda text: "".join(chr(ord(each) + 0xFEE0) if "!" <= each <= "~" else each for each in text),
]


@pytest.mark.parametrize("seed", range(6))
def test_texts_that_differ_in_case_or_spacing_stay_on_one_side(write, seed):
    draw = random.Random(seed)
    rows = numbered(100, stem=["hot, thin soup", "süße Soße, ılık", "这碗汤很好 and hot"][seed % 3])
    again = [(draw.choice(RESPELLINGS)(text), label) for text, label in rows]
    origin = {text: index % 100 for index, (text, _) in enumerate(rows + again)}
    corpus = load(write(rows + again), seed)
    sides = [{origin[text] for text in split.texts.to_pylist()} for split in corpus.splits.values()]
    assert list(map(len, sides)) == [80, 10, 10]
    assert sorted(pairs(corpus)) == sorted(rows + again)


def test_such_texts_are_dropped_from_the_users_earlier_split(check, write):
    train = write([*numbered(30), ("now here", "a")])
    test = write([*((text.upper(), label) for text, label in numbered(6)), ("nowhere", "a")], "test.csv")
    report = check(train, test=test)
    assert (report["dropped"], report["splits"]["test"]) == ({"train text also in test": 6}, 7)
    assert said(report, "Found 6 near-duplicates")
    assert check(train, test=test, same_text="exact")["dropped"] == {}


def test_stored_studies_keep_their_splits(write):
    """The fingerprints are those of the first release."""
    again = write([*ROWS, *((text.upper(), label) for text, label in ROWS)], "again.csv")
    assert load(write(ROWS)).fingerprint == "5adbd91da6a5ec03"
    assert load(again, same_text="exact", task="classification", split="none").fingerprint == "7f70f29d9b16fb1c"


def test_the_public_split_column():
    path = Path(__file__).resolve().parents[3] / "shared/data/emobank/emobank.csv"
    if not path.is_file():
        pytest.skip("the public data is not beside the repository")
    corpus = load(str(path), label="V", task="classification", drop_overlap=False)
    assert corpus.report.splits == {"train": 8062, "validation": 1000, "test": 1000}
