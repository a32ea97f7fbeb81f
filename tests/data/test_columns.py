import pytest

from msdf.errors import UserError
from tests.data.samples import as_csv, load, noted, numbered, pairs

WIDE = [(index, f"The title {index}", f"The body of item {index}", "ab"[index % 2]) for index in range(20)]
NAMES = ("id", "Heading", "Long Part", "kind")


@pytest.mark.parametrize("text", [["heading", "long_part"], [1, 2]])
def test_several_text_columns_are_joined(write, text):
    corpus = load(write(as_csv(WIDE, NAMES)), text=text)
    assert ("The title 0\ufdd1The body of item 0", "a") in pairs(corpus)
    assert (corpus.report.text_columns, corpus.report.label_column) == (["Heading", "Long Part"], "kind")


def test_a_name_wins_over_a_position(write):
    path = write(as_csv(numbered(20), ("1", "0")))
    assert load(path, header=True, text="1", label="0").labels == ["a", "b"]


def test_guesses_are_told(write):
    corpus = load(write(as_csv(WIDE, ("id", "heading", "body", "kind"))))
    assert noted(corpus, "as the text, and not 'heading'")
    assert noted(corpus, "column 'kind'")


@pytest.mark.parametrize("labels", [("question", "answer"), ("text", "image")])
def test_a_label_that_could_be_a_name_is_no_header(write, labels):
    assert load(write(as_csv(numbered(20, labels, "hi"), None))).report.read == 20


def test_a_header_that_is_also_a_label(write):
    assert load(write(as_csv(numbered(20, ("ham", "spam")), ("message", "spam")))).report.read == 20


@pytest.mark.parametrize(
    ("header", "settings", "message"),
    [
        (NAMES, {}, "Several columns could be the text.*'Heading'.*'Long Part'"),
        (("class", "x", "text", "topic"), {}, "Several columns could be the label.*'class'.*'topic'"),
        (NAMES, {"text": "headng"}, "data.text.*Did you mean 'Heading'"),
        (None, {"text": 4}, "no column '4'.*no header"),
        (NAMES, {"text": 3, "label": 3}, "both column 'kind'"),
        (NAMES, {"text": 1, "label": "id"}, "label of their own"),
        (("id", "text", "text", "label"), {"text": "text"}, "2 columns named"),
    ],
)
def test_unclear_columns_are_refused(write, header, settings, message):
    with pytest.raises(UserError, match=message):
        load(write(as_csv(WIDE, header)), **settings)


def test_a_test_file_may_order_its_columns_otherwise(write):
    rows = numbered(6, stem="another text")
    for header, settings in ((("label", "text"), {"text": 0, "label": 1}), (None, {})):
        test = write(as_csv([(y, x) for x, y in rows], header), "test.csv")
        assert pairs(load(write(numbered(20)), test=test, **settings), "test") == rows


def test_the_ids_of_a_short_unlabelled_test_file_are_no_labels(write):
    train = write(as_csv([(index, *row) for index, row in enumerate(numbered(40, (0, 1)))], None))
    test = load(train, test=write("0,one new text\n1,another new text\n", "test.csv"), text=1, label=2).test
    assert (test.texts.to_pylist(), test.labels) == (["one new text", "another new text"], None)
