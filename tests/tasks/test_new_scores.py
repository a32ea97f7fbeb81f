"""Regression, several labels a row and a positive class: scores against scikit-learn, and intervals' coverage."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics

from msdf.analysis.verdicts import compare_models
from msdf.tasks.multi_label import MultiLabel
from msdf.tasks.positive_class import PositiveClass
from msdf.tasks.regression import Regression

REGRESSION, SETS = Regression(["value"], 50, 10), MultiLabel(list("abcdef"))
POSITIVE = PositiveClass(["no", "yes"], 1, 0.9)


def scores_sample(random, rows):
    true = random.normal(50, 10, rows).round()
    return true, (50 + 0.7 * (true - 50) + 4 * random.standard_t(6, rows))[:, None]


def sets_sample(random, rows):
    true = (random.random((rows, 6)) < [0.5, 0.3, 0.2, 0.1, 0.05, 0.02]).astype(np.int8)
    return true, SETS.with_threshold(expit(4 * true - 3 + 1.3 * random.normal(size=true.shape)), 0.4)


def positive_sample(random, rows):
    true = (random.random(rows) < 0.15).astype(int)
    chance = expit(4 * true - 3 + 1.3 * random.normal(size=rows)).round(3)
    return true, POSITIVE.with_threshold(np.column_stack([1 - chance, chance]), 0.4)


@pytest.mark.parametrize("seed", range(5))
def test_regression_scores(seed):
    true, predicted = scores_sample(np.random.default_rng(seed), 50)
    assert REGRESSION.score(true, predicted) == pytest.approx(
        {
            "spearman": spearmanr(true, predicted[:, 0])[0],
            "pearson": pearsonr(true, predicted[:, 0])[0],
            "rmse": metrics.root_mean_squared_error(true, predicted),
            "mae": metrics.mean_absolute_error(true, predicted),
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_scores_and_threshold(seed):
    true, predicted = sets_sample(np.random.default_rng(seed), 300)
    chances, scores = predicted[:, :-1], SETS.score(true, predicted)
    for mean in ("micro", "macro"):
        expected = metrics.precision_recall_fscore_support(true, chances >= 0.4, average=mean, zero_division=0)[:3]
        assert [scores[f"{mean}_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["accuracy"] == metrics.accuracy_score(true, chances >= 0.4)
    assert scores["loss"] == pytest.approx(6 * metrics.log_loss(true.ravel(), chances.ravel()))
    precision, recall, _ = metrics.precision_recall_curve(true.ravel(), chances.ravel())
    chosen = SETS.decided(true, {"validation": chances})["validation"]
    assert SETS.score(true, chosen)["micro_f1"] == pytest.approx((2 * precision * recall / (precision + recall)).max())


@pytest.mark.parametrize("seed", range(5))
def test_positive_class_scores_and_threshold(seed):
    true, predicted = positive_sample(np.random.default_rng(seed), 300)
    chance, scores = predicted[:, 1], POSITIVE.score(true, predicted)
    expected = metrics.precision_recall_fscore_support(true, chance >= 0.4, average="binary")[:3]
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["accuracy"] == metrics.accuracy_score(true, chance >= 0.4)
    assert scores["average_precision"] == pytest.approx(metrics.average_precision_score(true, chance))
    precision, recall, _ = metrics.precision_recall_curve(true, chance)
    assert scores["recall_at_precision"] == recall[precision >= 0.9].max()
    chosen = POSITIVE.score(true, POSITIVE.decided(true, {"validation": predicted})["validation"])
    assert chosen["precision"] >= 0.9 and chosen["recall"] == scores["recall_at_precision"]


CASES = [
    *((REGRESSION, scores_sample, metric) for metric in ("spearman", "rmse")),
    *((SETS, sets_sample, metric) for metric in ("micro_f1", "macro_f1")),
    *((POSITIVE, positive_sample, metric) for metric in ("f1", "average_precision", "recall_at_precision")),
]


def coverage(task, sample, metric, rows, runs):
    """How often the interval holds the true score, and how often two equal models are told apart."""
    random = np.random.default_rng(0)
    truth = task.score(*sample(random, 200_000))[metric]
    measured = [task.measure(*sample(random, rows), metric) for _ in range(runs)]
    intervals = np.array([each.interval(task.metrics[metric].bounds) for each in measured])
    claims = [compare_models(*pair, metric, 1).verdict != "unclear" for pair in pairwise(measured)]
    return ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean(), np.mean(claims)


@pytest.mark.parametrize(("task", "sample", "metric"), CASES, ids=[case[2] for case in CASES])
def test_intervals_hold_the_true_score(task, sample, metric, monkeypatch):
    monkeypatch.setattr("msdf.tasks.intervals.RESAMPLES", 100)
    held, claims = coverage(task, sample, metric, 150, 60)
    assert held >= 0.88 and claims <= 0.12
