"""A quick form of benchmarks/verdicts.py, and of the verdicts in benchmarks/intervals.py."""

import pytest
from scipy import stats

from benchmarks import populations
from benchmarks.intervals import METRICS, Simulation
from benchmarks.verdicts import (
    NULL_CASES,
    POWER_CASES,
    TROUBLED_CASES,
    TROUBLES,
    Case,
    from_counts,
    from_rows,
    with_folds,
)
from msdf.analysis.seed_noise import dunnett


@pytest.mark.parametrize("trouble", ["none", *TROUBLES])
def test_few_studies_claim_a_difference_that_is_not_there(trouble):
    cases = [case for case in NULL_CASES + TROUBLED_CASES if case.trouble == trouble and case.seeds in (3, 5)]
    assert max(from_counts(case, 4_000) for case in cases) <= 0.06


def test_true_gaps_are_found():
    two_points, one_point, with_three_seeds = (from_counts(case, 20_000) for case in POWER_CASES)
    assert two_points >= 0.95 and one_point >= 0.75 and with_three_seeds >= 0.4
    assert from_counts(Case(5, 0.3, 4, 1.0, "one variant 10x"), 5_000) >= 0.55


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_whole_predictions_are_judged_as_the_counts_are(metric):
    assert from_rows(Case(3, 0.3, 1), 100, metric) <= 0.06
    one_point = POWER_CASES[1]
    assert from_rows(one_point, 80, metric) == pytest.approx(from_counts(one_point, 10_000), abs=0.12)


def test_folds_that_share_training_rows_need_the_wider_interval():
    assert with_folds(200, 5, 200) <= 0.05 < with_folds(200, 5, 200, corrected=False)


def test_the_critical_values_are_those_of_dunnetts_table():
    assert dunnett(1, 2) == pytest.approx(stats.t.ppf(0.975, 2), rel=1e-4)
    assert dunnett(1, 1) == pytest.approx(stats.t.ppf(0.975, 1), rel=1e-4)
    assert [dunnett(2, 10), dunnett(4, 20), dunnett(4), dunnett(9, 5)] == pytest.approx(
        [2.57, 2.65, 2.44, 3.97], abs=0.01
    )


@pytest.mark.parametrize("stratified", [True, False])
def test_a_few_rare_rows_neither_make_a_claim_nor_hide_a_difference(stratified):
    case = populations.Case(2, 200, 0.999, rare_recall=0.7, rare_rows=3, stratified=stratified, mistakes="sure")
    simulation = Simulation(case, seed=1)
    for metric in METRICS:
        assert simulation.no_false_claim(metric, 150) >= 0.95, metric
        assert simulation.difference_held(metric, 150) >= 0.93, metric
