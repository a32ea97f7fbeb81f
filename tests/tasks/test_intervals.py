import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.intervals import METRICS, SMS_SPAM, Simulation
from benchmarks.populations import Case
from msdf.tasks.classification import Classification
from msdf.tasks.influence import measure
from msdf.tasks.intervals import row_variance
from msdf.tasks.metrics import score
from tests.analysis.studies import predictions

score_interval = Classification([]).interval  # which counts the classes in the predictions

HARD_CASES = {
    "six rare rows": SMS_SPAM,
    "a rare class that may be absent": Case(3, 300, 0.97, rare_recall=0.5, rare_rows=2),
    "few mistakes, but sure ones": Case(2, 150, 0.99, mistakes="sure", sharpness=3),
    "a long tail of classes": Case(30, 150, 0.9, rare_recall=0.4, zipf=1.2),
    "many small classes": Case(40, 160, 0.7, stratified=True, mistakes="any"),
}


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "auc", "loss"])
def test_it_covers_the_true_score_95_times_in_100(metric):
    random = np.random.default_rng(0)
    labels = random.choice(3, 50_000, p=[0.6, 0.3, 0.1])
    probabilities = predictions(labels, 3, 2, 0)
    truth, samples = score(labels, probabilities)[metric], random.integers(len(labels), size=(600, 500))
    intervals = [score_interval(labels[rows], probabilities[rows], metric) for rows in samples]
    most = 0.997 if metric == "auc" else 0.975  # near 1, one badly ranked row weighs as much as all the others' spread
    assert 0.925 <= np.mean([low <= truth <= high for low, high in intervals]) <= most


@pytest.mark.parametrize("case", HARD_CASES)
def test_every_metric_is_held_where_the_rows_show_little(case):
    simulation = Simulation(HARD_CASES[case])
    held = {metric: simulation.score_held(metric, 300) for metric in METRICS}
    assert min(held.values()) >= 0.93, held


@pytest.mark.parametrize("rows", [5, 20, 150])
def test_accuracy_is_held_whatever_its_true_value(rows):
    labels, truths = np.zeros(rows, int), np.linspace(0.0005, 0.9995, 2000)
    held = np.zeros(len(truths))
    for right in range(rows + 1):
        low, high = score_interval(labels, np.eye(2)[(np.arange(rows) >= right).astype(int)], "accuracy")
        held += binom.pmf(right, rows, truths) * ((low <= truths) & (truths <= high))
    assert held.min() >= 0.95


@pytest.mark.parametrize("metric", METRICS)
def test_on_many_even_rows_it_is_as_narrow_as_the_normal_interval(metric):
    labels = np.arange(7_600) % 4
    probabilities = predictions(labels, 4, 2.5, 0)
    influence = measure(labels, probabilities, metric).influence
    low, high = score_interval(labels, probabilities, metric)
    assert 1 <= (high - low) / (2 * 1.96 * row_variance(influence @ influence, len(labels)) ** 0.5) <= 1.08


def test_a_class_without_rows_could_have_any_recall():
    labels = np.arange(3_000) % 3
    assert score_interval(labels, np.eye(4)[labels], "macro_recall") == pytest.approx((0.75, 1), abs=0.015)


def test_a_perfect_score_on_few_rows_is_not_certain():
    labels = np.arange(20) % 2
    assert score_interval(labels, np.eye(2)[labels], "accuracy") == pytest.approx((0.025 ** (1 / 20), 1), abs=5e-3)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("labels", [[0], [1, 1, 1], [0, 1, 2]])
def test_degenerate_rows_give_an_interval_around_the_score(labels, metric):
    labels, probabilities = np.array(labels), np.eye(3)[[0] * len(labels)]
    low, high = score_interval(labels, probabilities, metric)
    assert 0 <= low <= score(labels, probabilities)[metric] <= high < np.inf


@pytest.mark.parametrize("metric", METRICS)
def test_any_few_rows_give_an_interval_around_the_score(metric):
    random = np.random.default_rng(0)
    for _ in range(150):
        rows, classes = random.integers(1, 12), random.integers(2, 7)
        labels, votes = random.integers(classes, size=rows), random.multinomial(3, [1 / classes] * classes, rows)
        low, high = score_interval(labels, votes / 3, metric)
        assert 0 <= low <= score(labels, votes / 3)[metric] <= high <= (np.inf if metric == "loss" else 1)
        assert low < high
