from typing import get_args

import numpy as np
import pytest

from msdf.analysis.intervals import score_interval
from msdf.config.schema import Metric
from msdf.metrics import score
from tests.analysis.studies import predictions


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "auc", "loss"])
def test_it_covers_the_true_score_95_times_in_100(metric):
    random = np.random.default_rng(0)
    labels = random.choice(3, 50_000, p=[0.6, 0.3, 0.1])
    probabilities = predictions(labels, 3, 2, 0)
    truth, samples = score(labels, probabilities)[metric], random.integers(len(labels), size=(600, 500))
    intervals = [score_interval(labels[rows], probabilities[rows], metric) for rows in samples]
    assert 0.925 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.975


def test_a_perfect_score_on_few_rows_is_not_certain():
    labels = np.arange(20) % 2
    assert score_interval(labels, np.eye(2)[labels], "accuracy") == pytest.approx((0.839, 1), abs=1e-3)


@pytest.mark.parametrize("metric", get_args(Metric))
@pytest.mark.parametrize("labels", [[0], [1, 1, 1], [0, 1, 2]])
def test_degenerate_rows_give_an_interval_around_the_score(labels, metric):
    labels, probabilities = np.array(labels), np.eye(3)[[0] * len(labels)]
    low, high = score_interval(labels, probabilities, metric)
    assert 0 <= low <= score(labels, probabilities)[metric] <= high < np.inf
