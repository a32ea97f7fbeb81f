import numpy as np
import pytest

from msdf.analysis.costs import costs_differ, pareto_front
from msdf.analysis.importance import importance, varied_parameters
from msdf.analysis.plots import running_seconds
from msdf.search.searcher import Policy
from msdf.search.storage import Storage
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


def test_a_front_is_not_drawn_through_timing_noise():
    def timed(*costs):
        return [
            Trial(n, "complete", {}, {"train.max_length": length}, validation={"loss": -ms}, inference_ms=ms)
            for n, (length, ms) in enumerate(costs)
        ]

    assert not costs_differ(timed((20, 0.35), (40, 0.36)))
    assert not costs_differ(timed((20, 0.35), (20, 0.9)))
    assert costs_differ(trials := timed((20, 0.35), (20, 0.36), (90, 0.9)))
    assert [on_front.number for on_front in pareto_front(trials, "loss")] == [1, 2]


def planted_search(seed, strength, trials=20):
    """The real sampler and pruner, on curves that rise towards a score which only `train.lr` moves."""
    policy, random, storage = Policy(), np.random.default_rng(seed), Storage(None, "accuracy")
    storage.study.pruner = policy.pruner()
    for number in range(trials):
        storage.study.sampler = policy.sampler(seed, number)
        handle = storage.ask()
        params = {key: handle.suggest_float(key, 1e-5, 1e-3, log=True) for key in ("train.lr", "a", "b", "c")}
        params["heads"] = handle.suggest_categorical("heads", [2, 4, 8])
        storage.describe(number, params=params, settings={})
        final = 0.8 + strength * np.log10(params["train.lr"] / 1e-4) + random.normal(0, 0.01)
        for percent in policy.rungs:
            probe = final - 0.3 * (1 - percent / 100) + random.normal(0, 0.01)
            storage.add_point(number, {"step": percent, "percent": percent, "probe": probe}, 0)
            if storage.should_prune(number, percent, probe):
                storage.finish(number, "pruned")
                break
        else:
            storage.finish(number, "complete", validation={"accuracy": final})
    return importance(varied_parameters(storage.trials, "accuracy"), "accuracy")


def test_searches_that_prune_most_trials_find_the_planted_parameter_and_seldom_another():
    found, idle = ([planted_search(seed, strength) for seed in range(20)] for strength in (0.06, 0))
    assert sum(next(iter(each)) == "train.lr" and each["train.lr"] > 0.3 for each in found) >= 17
    assert sum(any(each.values()) for each in idle) <= 3


def test_pruned_trials_alone_show_a_parameter_by_their_scores():
    def pruned(n):
        curve = [{"percent": 15, "probe": 2 - n / 20}]
        return Trial(n, "pruned", {"lr": 1e-5 * 1.3**n, "dropout": 7 * n % 18 / 40}, {}, curve=curve)

    assert shares([pruned(n) for n in range(18)]) == pytest.approx({"lr": 1, "dropout": 0}, abs=0.02)
