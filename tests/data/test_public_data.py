"""Public files as they stand. They are not ours to ship, so these tests skip where they are absent."""

from pathlib import Path

import pytest

from tests.data.samples import load, streamed

DATA = Path(__file__).resolve().parents[2].parent / "shared" / "data"
TOUTIAO = {"separator": "_!_", "text": 3, "label": 2}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data is not beside the repository")


@pytest.mark.parametrize(
    ("file", "settings", "rows", "classes"),
    [
        ("ag_news/train.csv", {}, 18_911, 4),
        ("ag_news/test.csv", {}, 7_600, 4),
        ("ag_news/test_original.csv", {"text": [1, 2]}, 7_600, 4),
        ("thucnews/train.txt", {}, 33_590, 10),
        ("thucnews/dev.txt", {}, 10_000, 10),
        ("thucnews/test.txt", {}, 10_000, 10),
        ("toutiao/toutiao_cat_data.dev.txt", TOUTIAO, 10_000, 15),
        ("toutiao/toutiao_cat_data.test.txt", TOUTIAO, 10_000, 15),
        ("waimai/waimai_10k.csv", {}, 11_987, 2),
        ("banking77/train.csv", {}, 10_003, 77),
        ("banking77/test.csv", {}, 3_080, 77),
        ("sms_spam_uci/SMSSpamCollection", {}, 5_574, 2),
        ("sms_spam_kaggle/spam.csv", {}, 5_572, 2),
    ],
)
def test_every_row_is_read_and_predicted(file, settings, rows, classes):
    corpus = load(str(DATA / file), **settings)
    assert (corpus.report.read, len(corpus.labels), corpus.report.dropped) == (rows, classes, {})
    texts = streamed(str(DATA / file), corpus.report.text_columns, separator=settings.get("separator"))
    assert sorted(texts) == sorted(text for split in corpus.splits.values() for text in split.texts.to_pylist())


def test_two_forms_of_one_test_set_have_the_same_texts():
    original = streamed(str(DATA / "ag_news/test_original.csv"), text=[1, 2], long_columns="start")
    merged = streamed(str(DATA / "ag_news/test.csv"))
    assert [text.split() for text in original] == [text.split() for text in merged]


def test_the_official_splits_lose_their_overlap_and_test_stays_whole():
    corpus = load(str(DATA / "thucnews"), label_names=str(DATA / "thucnews/class.txt"))
    train, validation, test = (set(split.texts.to_pylist()) for split in corpus.splits.values())
    assert not (train & validation or train & test or validation & test)
    assert (len(corpus.test), corpus.report.label_names["0"]) == (10_000, "finance")
