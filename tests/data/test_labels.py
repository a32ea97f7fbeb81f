import json

import pytest

from msdf.config.schema import DataConfig
from msdf.data.corpus import load_labelled
from msdf.data.table import ReadOptions
from msdf.errors import UserError
from msdf.tasks.classification import Classification
from tests.data.samples import as_csv, load, noted, numbered, pairs

NAMES = ["World", "Sports", "Business", "Tech"]


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        ((10, 9, -1), ["-1", "9", "10"]),
        (("b ", " a", "None"), ["None", "a", "b"]),
        (("01", "1", "1.0", "1.5"), ["01", "1", "1.5"]),
        (("spam", "spam", "Spam", "ham"), ["ham", "spam"]),
        ((0, 1, "NA"), ["0", "1"]),
        (("food, drink", "travel"), ["food, drink", "travel"]),
    ],
)
def test_labels_are_the_users_own_in_order(write, given, labels):
    assert load(write(numbered(48, given))).labels == labels


@pytest.mark.parametrize("raw", [(0, 1, 2, 3), (1, 2, 3, 4), (9, 10, 20, 100)])
def test_names_from_a_list_a_file_or_a_map(write, raw):
    for names in (NAMES, write("\r\n".join(NAMES) + "\r\n", "names.txt"), dict(zip(raw, NAMES, strict=True))):
        corpus = load(write(numbered(40, raw)), label_names=names)
        assert sorted(pairs(corpus)) == sorted(numbered(40, NAMES))
        assert corpus.report.label_names == dict(zip(map(str, raw), NAMES, strict=True))


def test_rows_without_a_text_or_a_label_are_counted(write):
    report = load(write([*numbered(20), (" ", "a"), ("no label", "")])).report
    assert (report.read, report.labels) == (22, {"a": 11, "b": 10})
    assert report.dropped == {"empty text": 1, "no label": 1}


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (numbered(20, ("a",)), {}, "only one class"),
        (numbered(20, ("a", "b", "a|b")), {"task": "classification"}, "multi-label"),
        (numbered(20, ("['a', 'b']", "c")), {"task": "classification"}, "multi-label"),
        (numbered(3003, range(1001)), {}, "limit of 1,000 classes"),
        (numbered(30, (1, 2, 3)), {"label_names": NAMES}, "4 names for the 3 labels"),
        (numbered(20), {"label_names": ["x", "y"]}, "give a map"),
        (numbered(20), {"label_names": {"c": "x"}}, "but the labels are"),
        (numbered(20, (0, 1)), {"label_names": "names.txt"}, "no such file"),
    ],
)
def test_unusable_labels_are_refused(write, rows, settings, message):
    with pytest.raises(UserError, match=message):
        load(write(rows), **settings)


def test_lists_of_labels_are_no_classes(write):
    records = [{"text": x, "label": [y]} for x, y in numbered(20)] + [{"text": "both", "label": ["a", "b"]}]
    with pytest.raises(UserError, match="multi-label"):
        load(write(json.dumps(records), "rows.json"), task="classification")


def test_a_label_only_in_test_is_kept_and_noted(write):
    rows = [*numbered(8, ("a", "c"), "other"), ("a new kind", "b")]
    corpus = load(write(numbered(20, ("a", "c"))), test=write(rows, "test.csv"))
    assert (corpus.labels, pairs(corpus, "test")) == (["a", "b", "c"], rows)
    assert noted(corpus, "The label 'b' is in")


@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize("theirs", [(1, 2, 3, 4), (1, 2, 4), ("w", "x", "y", "z")])
def test_labels_of_another_scheme_are_refused(write, theirs, names):
    with pytest.raises(UserError, match="do not match"):
        load(write(numbered(40, range(4))), test=write(numbered(12, theirs, "other"), "test.csv"), label_names=names)


@pytest.mark.parametrize("content", ["id,text\n1,one\n2,\n", "text,label\none,-1\n ,-1\n", "one\n\n"])
def test_an_unlabelled_test_file(write, content):
    test = load(write(numbered(20)), test=write(content, "test.txt")).test
    assert (test.texts.to_pylist(), test.labels) == (["one", ""], None)


def test_validation_needs_labels(write):
    with pytest.raises(UserError, match="validation needs them"):
        load(write(numbered(20)), validation=write("text\none\n", "dev.csv"))


def test_evaluating_keeps_the_models_order_and_appends_unseen_labels(write):
    path = write([("one", "b"), ("", "A "), ("one", "z"), ("four", "A"), ("five", "")])
    split, task, report = load_labelled(path, ReadOptions(DataConfig()), Classification(["b", "A", "c", "d"]))
    assert (task.labels, split.labels.tolist()) == (["b", "A", "c", "d", "z"], [0, 1, 4, 1])
    assert (split.texts.to_pylist(), report.dropped) == (["one", "", "one", "four"], {"no label": 1})


@pytest.mark.parametrize(
    ("given", "names"), [((1, 3), None), ((1, 3), NAMES), (("Sports", "Tech"), None), (("Sports", "Tech"), NAMES)]
)
def test_evaluating_a_model_with_names_on_raw_labels_or_names(write, given, names):
    model = load(write(numbered(40, range(4))), label_names=NAMES)
    path = write(as_csv(numbered(4, given), None), "new.csv")
    config = DataConfig(label_names=names)
    split, task, _ = load_labelled(path, ReadOptions(config, ["text"], "label"), model.task, model.report.label_names)
    assert [task.labels[index] for index in split.labels] == ["Sports", "Tech"] * 2


def test_an_invisible_character_makes_no_class_of_its_own(write):
    corpus = load(write(numbered(40, ("a", "b", "a\u200b", "\u200eb"))))
    assert corpus.report.labels == {"a": 20, "b": 20}
