import math

import numpy as np
import pyarrow as pa
import pytest

from msdf.data.corpus import Corpus, DataReport, Split
from msdf.tasks import baseline
from msdf.tasks.baseline import predict_baseline
from msdf.tasks.classification import Classification


def score_baseline(data):
    return data.score(predict_baseline(data))


def split(texts, labels):
    return Split(pa.array(texts, pa.large_string()), None if labels is None else np.array(labels))


def corpus(train, validation, test=None, classes=2):
    return Corpus(
        Classification(list(map(str, range(classes)))), train, validation, test, DataReport(0, {}, {}, {}, [], ""), ""
    )


@pytest.mark.parametrize(
    ("cues", "filler", "space"),
    [
        (["dog bites", "bites dog"], ["a", "the", "old", "man", "here"], " "),
        (["好吃", "吃好"], "今天的外卖很快到了", ""),
    ],
    ids=["english", "chinese"],
)
def test_it_learns_pairs_of_words_and_of_characters(cues, filler, space):
    random = np.random.default_rng(0)

    def rows(amount):
        labels = np.arange(amount) % 2
        around = random.choice(list(filler), (amount, 2, 3))
        return split([space.join([*a, cues[label], *b]) for label, (a, b) in zip(labels, around, strict=True)], labels)

    data = corpus(rows(200), rows(60), rows(60))
    scores = score_baseline(data)
    assert min(scores["validation"]["accuracy"], scores["test"]["accuracy"]) > 0.95
    assert scores == score_baseline(data)


def test_on_small_data_it_knows_a_word_by_its_stem():
    train = split(["refunded", "refunding", "delivered", "delivering"], [0, 0, 1, 1])
    assert score_baseline(corpus(train, split(["delivers", "refunds"], [1, 0])))["validation"]["accuracy"] == 1


@pytest.mark.parametrize(
    "train", [(["a", "b"], [0, 2]), (["a", "b"], [2, 2]), (["", " "], [0, 1]), (["a"], [0])], ids=str
)
def test_tiny_data_and_labels_missing_from_train_give_finite_scores(train):
    scores = score_baseline(corpus(split(*train), split(["a", "", "b"], [0, 1, 2]), split(["a"], None), classes=3))
    assert list(scores) == ["validation"]
    assert all(math.isfinite(value) for value in scores["validation"].values())
    assert scores["validation"]["loss"] < 3


def test_huge_data_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(baseline, "MAX_ROWS", 20)
    sorted_by_class = split(["good"] * 100 + ["bad"] * 100, [0] * 100 + [1] * 100)
    assert baseline.baseline_rows(200, 2) == 20
    assert score_baseline(corpus(sorted_by_class, split(["good", "bad"], [0, 1])))["validation"]["accuracy"] == 1
