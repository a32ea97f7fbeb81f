from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from msdf.analysis.gains import gains_of
from msdf.analysis.verdicts import compare_models
from msdf.tasks.classification import Classification
from tests.analysis.studies import search, with_rivals, with_winner


def test_a_gain_is_the_difference_of_the_stored_predictions_accuracies(tmp_path):
    view = with_rivals(with_winner(search(tmp_path, job={"search": {"metric": "accuracy"}})), first=1.5, floor=4)
    first, floor = gains_of(view)
    labels, ours, theirs = (
        view.rows["test"].labels,
        view.predictions(view.winner, "test"),
        view.rival_predictions("first", "test"),
    )
    assert first.delta == pytest.approx((ours.argmax(1) == labels).mean() - (theirs.argmax(1) == labels).mean())
    assert (first.split, first.verdict, floor.verdict) == ("test", "better", "worse")
    assert "behind TF-IDF" in floor.sentence


def test_a_search_that_gained_nothing_says_so(tmp_path):
    view = search(tmp_path, 1)
    view.trials.append(replace(view.trials[0], number=1))
    assert gains_of(with_winner(view))[0].sentence == "The search gained nothing: no trial beat the first."
    behind = with_rivals(with_winner(search(tmp_path)), first=4)
    assert gains_of(behind)[0].sentence.endswith("The search gained nothing.")


def test_without_the_rivals_predictions_nothing_is_claimed(tmp_path):
    gains = gains_of(with_winner(search(tmp_path)))
    assert [(gain.split, gain.interval, gain.verdict) for gain in gains] == [
        (split, None, "unclear") for split in ("validation", "test")
    ]


def test_a_lead_on_validation_needs_more_as_validation_chose_it(tmp_path):
    on_test = gains_of(with_rivals(with_winner(search(tmp_path))))[0]
    (tmp_path / "other").mkdir()
    on_validation = gains_of(with_rivals(with_winner(search(tmp_path / "other"), splits=["validation"])))[0]
    assert np.ptp(on_validation.interval) > 1.3 * np.ptp(on_test.interval)


@pytest.mark.parametrize("rows", [30, 150, 1000])
def test_equal_models_are_seldom_told_apart_and_only_where_the_sign_test_nearly_agrees(rows):
    random, task, labels, claims = np.random.default_rng(rows), Classification(["a", "b"]), np.arange(rows) % 2, 0
    for _ in range(200):
        wrong = random.random((2, rows)) < 0.15
        sides = [task.measure(labels, 0.1 + 0.8 * np.eye(2)[labels ^ each], "accuracy") for each in wrong]
        if compare_models(*sides, "accuracy", 1).verdict != "unclear":
            claims += 1
            assert binomtest(int((wrong[0] & ~wrong[1]).sum()), int((wrong[0] ^ wrong[1]).sum())).pvalue < 0.1
    assert claims <= 14
