import numpy as np
import pytest

from msdf.analysis.importance import importance, varied_parameters
from msdf.analysis.plots import pareto_front, running_seconds
from msdf.search.view import Trial


def trial(number, loss=0.0, params=None, state="complete", **fields):
    return Trial(number, state, params or {}, {}, validation={"loss": loss}, **fields)


def shares(trials):
    return importance(varied_parameters(trials, "loss"), "loss")


def test_importance_finds_a_peak_and_gives_no_credit_for_moving_with_it():
    random, trials = np.random.default_rng(0), []
    for number in range(200):
        exponent = random.uniform(-6, -2)
        distance = abs(exponent + 4)
        params = {"lr": 10**exponent, "follower": distance + random.normal(0, 0.6), "idle": [None, 8, "a"][number % 3]}
        if number % 2:
            params["conditional"] = random.uniform()
        trials.append(trial(number, distance + random.normal(0, 0.1), params))
    found = shares(trials)
    assert found.pop("lr") > 0.8
    assert found == pytest.approx({"follower": 0, "idle": 0, "conditional": 0}, abs=0.02)


def test_pruned_trials_count_against_their_values():
    trials = [trial(n, n, {"arch": "ab"[n % 2]}, "pruned" if n % 2 else "complete") for n in range(20)]
    assert shares(trials)["arch"] > 0.8


def test_noise_gives_no_parameter_a_large_share():
    random = np.random.default_rng(0)
    trials = [trial(n, random.normal(), dict(zip("abcd", random.random(4).tolist(), strict=True))) for n in range(60)]
    assert max(shares(trials).values()) < 0.2


def test_few_or_equal_trials_give_no_importance():
    assert shares([trial(n, n, {"x": n}) for n in range(5)]) == {}
    assert shares([trial(n, 1.0, {"x": n}) for n in range(20)]) == {}


def test_the_pareto_front_keeps_what_nothing_beats_on_both():
    points = [(0.5, 1.0), (0.4, 1.0), (0.6, 2.0), (0.2, 3.0), (0.2, 4.0)]
    trials = [trial(number, loss, inference_ms=cost) for number, (loss, cost) in enumerate(points)]
    assert [on_front.number for on_front in pareto_front(trials, "loss")] == [1, 3]


def test_the_clock_stops_while_a_study_is_paused():
    spans = [(1000, 10), (1005, 10), (90_000, 5)]
    trials = [trial(number, started=start, seconds=seconds) for number, (start, seconds) in enumerate(spans)]
    assert running_seconds(trials) == {0: 10, 1: 15, 2: 20}
