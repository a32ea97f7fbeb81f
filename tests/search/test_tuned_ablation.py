"""Ablations in which every variant has a search of its own."""

import itertools
from collections import Counter
from statistics import fmean

import pytest

import msdf
from msdf.search.storage import Storage
from tests.support.in_process import at, interrupt
from tests.support.plans import plan_of, play
from tests.support.whole import runs_of

PLAN = "ablation.plan={full: {}, still: {model.dropout: 0}, plain: {model.arch: cls}}"


def test_each_variant_has_the_same_budget_and_runs_its_own_best_on_fresh_seeds(quick):
    def score(trial):
        return (1 if trial.variant == "plain" else -1) * trial.settings["train.lr"]

    trials = play(plan_of("ablate", *quick, PLAN, "ablation.tune=7", "ablation.seeds=2"), score).trials
    assert set(Counter((trial.variant, trial.tuning) for trial in trials).values()) == {7, 2}
    assert {(trial.tuning, trial.seed) for trial in trials} == {(True, 0), (False, 1), (False, 2)}
    for final in (trial for trial in trials if not trial.tuning):
        tries = [trial for trial in trials if trial.tuning and trial.variant == final.variant]
        assert final.settings == max(tries, key=score).settings | {"train.seed": final.seed}
        assert len({str(trial.params) for trial in tries}) == 7
        assert len({trial.settings["model.dropout"] for trial in tries} - {0}) > 1 or final.variant == "still"
        assert ("model.fusion_init" in final.params) == (final.variant != "plain")
    assert {trial.settings["model.dropout"] for trial in trials if trial.variant == "still"} == {0}


def test_a_trial_is_pruned_only_against_its_own_variant_and_seeds_wait_only_for_it(quick):
    searcher = plan_of("ablate", *quick, PLAN, "ablation.tune=2", "ablation.seeds=1").searcher
    record = Storage(None, searcher.metric)
    for score in (0.9, 0.9, 0.3):
        number = searcher.propose(record).number
        record.add_point(number, {"step": 1, "percent": 15, "probe": score}, 0)
        record.finish(number, "complete", validation={searcher.metric: score})
    second = [searcher.propose(record).number for _ in range(3)]
    assert [searcher.should_prune(record, number, 15, 0.5) for number in second] == [True, True, False]
    assert searcher.propose(record) is None
    record.finish(second[1], "pruned")
    assert (searcher.propose(record).variant, searcher.propose(record)) == ("still", None)


def test_one_space_may_hold_keys_that_some_variants_lack(quick):
    space = "search.space={model.fusion_init: [0.2, 0.6], train.warmup: [0.06, 0.2]}"
    trials = play(plan_of("ablate", *quick, PLAN, space, "ablation.tune=9", "ablation.seeds=1")).trials
    assert Counter(trial.variant for trial in trials if trial.tuning) == {"full": 4, "still": 4, "plain": 2}


def test_it_is_one_study_that_resumes_grows_and_reports_each_search(quick, tmp_path, in_process):
    job = [*quick, "train.epochs=1", "ablation.plan={full: {}, plain: {model.arch: cls}}", "search.prune=false"]
    job += ["ablation.tune=3", f"out={tmp_path}"]
    with at(3, "point", interrupt), pytest.raises(KeyboardInterrupt):
        msdf.ablate(*job, "ablation.seeds=1")
    assert msdf.report(tmp_path).exists() and len(msdf.ablate(*job, "ablation.seeds=1")["history"]) == 8
    summary, table = msdf.ablate(*job, "ablation.seeds=2"), msdf.trials(tmp_path)
    assert table["tuning"].tolist() == [True] * 6 + [False] * 4 and not table["tuning"][summary["best"]["trial"]]
    for variant in summary["variants"]:
        own = table[table["variant"] == variant["name"]]
        scores = own[own["tuning"]]["score"]
        assert variant["mean"] == pytest.approx(own[~own["tuning"]]["validation.macro_f1"].mean())
        assert variant["search"]["params"]["train.lr"] == own["train.lr"][scores.idxmax()]
        expected = [fmean(map(max, itertools.combinations(scores, drawn))) for drawn in (1, 2, 3)]
        assert variant["search"]["expected_best"] == pytest.approx(expected)
    assert "the expected best" in (tmp_path / "report.html").read_text()
    assert Counter(run.data.tags["msdf.stage"] for run in runs_of(tmp_path)[1]) == {"tuning": 6, "seeds": 4}
