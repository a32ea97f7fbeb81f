import numpy as np
import pytest

from msdf.tasks.classification import Classification
from msdf.tasks.influence import measure
from msdf.tasks.intervals import row_variance
from msdf.tasks.metrics import score
from tests.analysis.studies import predictions

METRICS = tuple(Classification.metrics)


@pytest.fixture(scope="module")
def bootstrap():
    """Two models on imbalanced rows, and their scores on each of many resamples."""
    random = np.random.default_rng(0)
    labels = random.choice(4, 800, p=[0.55, 0.25, 0.12, 0.08])
    models = [predictions(labels, 4, skill, seed) for seed, skill in enumerate((2.0, 2.2))]
    samples = random.integers(len(labels), size=(1000, len(labels)))
    return labels, models, [[score(labels[rows], model[rows]) for model in models] for rows in samples]


@pytest.mark.parametrize("metric", METRICS)
def test_row_noise_matches_a_plain_bootstrap(bootstrap, metric):
    labels, models, resampled = bootstrap
    first, second = (measure(labels, model, metric) for model in models)
    assert first.value == pytest.approx(score(labels, models[0])[metric])
    for influence, draws in (
        (first.influence, [one[metric] for one, _ in resampled]),
        (second.influence - first.influence, [other[metric] - one[metric] for one, other in resampled]),
    ):
        assert row_variance(influence @ influence, len(labels)) ** 0.5 == pytest.approx(np.std(draws), rel=0.08)


@pytest.mark.parametrize("metric", [metric for metric in METRICS if "_" in metric])
def test_it_is_the_jackknife_even_where_a_class_has_one_row_or_none(metric):
    labels, predicted = np.array([0, 0, 0, 1, 1, 2, 4]), np.eye(6)[[0, 0, 1, 1, 3, 2, 0]]
    left_out = np.array([score(np.delete(labels, row), np.delete(predicted, row, 0))[metric] for row in range(7)])
    assert measure(labels, predicted, metric).influence == pytest.approx(6 * (left_out.mean() - left_out))


def test_auc_is_the_jackknife_even_with_ties():
    random = np.random.default_rng(0)
    labels, votes = np.repeat([0, 1, 3], [9, 4, 2]), random.multinomial(4, [0.25] * 4, 15) / 4
    left_out = np.array([score(np.delete(labels, row), np.delete(votes, row, 0))["auc"] for row in range(15)])
    measured = measure(labels, votes, "auc")
    assert measured.value == pytest.approx(score(labels, votes)["auc"])
    assert measured.influence == pytest.approx(14 * (left_out.mean() - left_out))
