from dataclasses import replace

import optuna
import pytest

import msdf
from msdf.search.storage import STUDY_NAME, read_trials
from tests.support.plans import plan_of, play

SPACE = "search.space={model.dropout: {low: 0, high: 0.9}}"


def dropouts(record):
    return [trial.params["model.dropout"] for trial in record.trials]


@pytest.mark.parametrize(("metric", "sign"), [("accuracy", -1), ("loss", 1)])
def test_the_search_closes_in_on_the_best_value(quick, metric, sign):
    plan = plan_of("tune", *quick, SPACE, "search.trials=30", f"search.metric={metric}")
    record = play(plan, lambda trial: sign * abs(trial.params["model.dropout"] - 0.7))
    assert sum(abs(value - 0.7) < 0.15 for value in dropouts(record)[-15:]) >= 10  # chance would give 5
    assert plan.searcher.winner(record.trials).params["model.dropout"] == pytest.approx(0.7, abs=0.03)


def test_a_search_extended_draws_what_it_would_have_drawn_in_one_go(quick):
    def run(trials, record=None, seed=0):
        plan = plan_of("tune", *quick, SPACE, f"search.trials={trials}", f"seed={seed}")
        return play(plan, lambda trial: trial.params["model.dropout"], record)

    assert dropouts(run(9, run(3))) == dropouts(run(9)) != dropouts(run(9, seed=1))


def test_the_winner_is_the_finalist_that_holds_up_on_fresh_seeds(quick):
    plan = plan_of("tune", *quick, SPACE, "search.trials=4", "search.confirm_top=2", "search.confirm_seeds=2")
    # Trial 2 was lucky, once in the search and once again; trial 1 is better on average.
    reruns = {(2, 1): 0.85, (2, 2): 0.5, (1, 1): 0.7, (1, 2): 0.75}

    def score(trial):
        return [0.1, 0.8, 0.9, 0.2][trial.number] if trial.confirms is None else reruns[trial.confirms, trial.seed]

    trials = play(plan, score).trials
    winner = plan.searcher.winner(trials)
    assert len(trials) == plan.outline()["trials"] == 8
    assert (winner.confirms, winner.seed) == (1, 2)
    assert winner.settings == trials[1].settings | {"train.seed": 2}
    assert winner.number in plan.searcher.worth_keeping(trials)
    assert plan.searcher.rungs(trials[1]) and not plan.searcher.rungs(winner)
    assert plan.searcher.winner(trials[:6]).number == 2  # until every rerun is done
    for state, owed, origin in (("failed", 0, 1), ("pruned", 1, None)):
        cut = [replace(t, state=state, validation=None) if (t.confirms, t.seed) == (2, 2) else t for t in trials]
        assert (plan.searcher.unproposed(cut), plan.searcher.winner(cut).confirms) == (owed, origin)


def test_a_hopeless_trial_is_pruned_and_optuna_is_told_so(quick, in_process, tmp_path):
    job = {"train": {"lr": 3e-3}, "search": {"space": {"train.lr": [3e-3, 1e-9, 2e-9, 3e-9, 4e-9, 5e-9]}}}
    fixed = ["model.arch=cls", "train.head_lr=1e-4", "search.metric=loss", "search.confirm_top=1"]
    summary = msdf.tune(job, *quick, *fixed, "search.confirm_seeds=1", out=tmp_path, quiet=True)
    study = optuna.load_study(study_name=STUDY_NAME, storage=f"sqlite:///{tmp_path / 'study.db'}")
    assert [trial.state.name.lower() for trial in study.trials] == [line["state"] for line in summary["history"]]
    assert [trial.params for trial in study.trials] == [line["params"] for line in summary["history"]]
    pruned = [trial for trial in read_trials(tmp_path / "study.db") if trial.state == "pruned"]
    assert len(pruned) == summary["trials"]["pruned"] > 0
    assert all(trial.curve[-1]["epoch"] < 2 and trial.validation is None for trial in pruned)
    assert (summary["best"]["trial"], summary["history"][6]["confirms"]) == (6, 0)


def test_without_pruning_no_trial_is_looked_at_early(quick):
    plan = plan_of("tune", *quick, "search.prune=false", "search.trials=1")
    assert plan.searcher.rungs(play(plan).trials[0]) == ()


def test_a_time_budget_ends_the_search_but_not_before_it_has_a_model(quick, in_process, tmp_path):
    summary = msdf.tune(*quick, "search.minutes=1e-6", "search.trials=50", out=tmp_path, quiet=True)
    assert (summary["status"], summary["trials"]) == ("finished", {"complete": 1, "pruned": 0, "failed": 0})
    assert summary["best"]["test"]["accuracy"] > 0
