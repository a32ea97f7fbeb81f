"""A quick form of benchmarks/verdicts.py, and of the verdicts in benchmarks/intervals.py."""

import pytest

from benchmarks import populations
from benchmarks.intervals import METRICS, Simulation
from benchmarks.verdicts import NULL_CASES, POWER_CASES, Case, from_counts, from_rows


@pytest.mark.parametrize("case", NULL_CASES, ids=str)
def test_few_studies_claim_a_difference_that_is_not_there(case):
    assert from_counts(case, 10_000) <= 0.06


def test_true_gaps_are_found():
    two_points, one_point = (from_counts(case, 10_000) for case in POWER_CASES)
    assert two_points >= 0.95
    assert one_point >= 0.5


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_whole_predictions_are_judged_as_the_counts_are(metric):
    assert from_rows(Case(3, 0.3, 1), 150, metric) <= 0.06
    two_points, one_point = POWER_CASES
    assert from_rows(two_points, 60, metric) >= 0.95
    assert from_rows(one_point, 150, metric) == pytest.approx(from_counts(one_point, 10_000), abs=0.1)


@pytest.mark.parametrize("stratified", [True, False])
def test_a_few_rare_rows_neither_make_a_claim_nor_hide_a_difference(stratified):
    case = populations.Case(2, 200, 0.999, rare_recall=0.7, rare_rows=3, stratified=stratified, mistakes="sure")
    simulation = Simulation(case, seed=1)
    for metric in METRICS:
        assert simulation.no_false_claim(metric, 150) >= 0.95, metric
        assert simulation.difference_held(metric, 150) >= 0.93, metric
