import json
from dataclasses import replace

import numpy as np
import pytest

from msdf.analysis.finding import finding
from msdf.analysis.verdicts import judge
from msdf.search.view import StudyView, prediction_path
from msdf.tasks.classification import Classification
from tests.analysis.studies import ablation, run, store

SKILLS = {"full": 2.0, "same": 2.0, "weak": 1.0, "strong": 3.2}


def judged(view):
    return {variant["name"]: variant for variant in json.loads(json.dumps(judge(view), allow_nan=False))}


def set_state(view, state, variant, seeds):
    for index, trial in enumerate(view.trials):
        if trial.variant == variant and trial.seed in seeds:
            view.trials[index] = replace(trial, state=state, validation=None)


@pytest.mark.parametrize("metric", tuple(Classification.metrics))
def test_every_metric_gives_the_right_verdicts(tmp_path, metric):
    variants = judged(ablation(tmp_path, SKILLS, 5, settings={"metric": metric}))
    assert [variant["verdict"] for variant in variants.values()] == ["reference", "unclear", "worse", "better"]
    weak = variants["weak"]
    assert weak["mean"] == weak["scores"][metric]
    assert weak["delta"] == pytest.approx(weak["mean"] - variants["full"]["mean"])
    assert weak["interval"] == pytest.approx([weak["delta"] - weak["detectable"], weak["delta"] + weak["detectable"]])


def test_one_seed_never_gives_a_verdict(tmp_path):
    weak = judged(ablation(tmp_path, SKILLS, 1))["weak"]
    assert weak["delta"] < -0.1
    assert (weak["verdict"], weak["interval"], weak["std"], weak["detectable"]) == ("unclear", None, None, None)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_only_the_asked_split_is_read(tmp_path, monkeypatch, split):
    read, stored = set(), StudyView.predictions
    monkeypatch.setattr(StudyView, "predictions", lambda view, trial, at: read.add(at) or stored(view, trial, at))
    judge(ablation(tmp_path, SKILLS, settings={"split": split}))
    assert read == {split}


def test_only_seeds_that_both_sides_finished_are_compared(tmp_path):
    view = ablation(tmp_path, SKILLS, 4)
    set_state(view, "failed", "full", [0])
    set_state(view, "running", "weak", [3])
    set_state(view, "failed", "strong", [1, 2, 3])
    variants = judged(view)
    scores = {(t.variant, t.seed): t.validation["macro_f1"] for t in view.trials if t.validation}
    assert variants["weak"]["delta"] == pytest.approx(np.mean([scores["weak", s] - scores["full", s] for s in (1, 2)]))
    counts = {name: (variant["seeds"], variant["paired"], variant["failed"]) for name, variant in variants.items()}
    assert counts == {"full": (3, 3, 1), "same": (4, 3, 0), "weak": (3, 2, 0), "strong": (1, 0, 3)}
    assert variants["strong"]["delta"] is None


def test_a_failure_that_was_made_good_is_not_counted(tmp_path):
    view = ablation(tmp_path, SKILLS)
    set_state(view, "failed", "weak", [0])
    run(view, 100, 1.0, seed=0, variant="weak")
    assert (judged(view)["weak"]["seeds"], judged(view)["weak"]["failed"]) == (3, 0)


def test_lost_or_broken_predictions_count_as_failures(tmp_path):
    view = ablation(tmp_path, {"full": 2})
    prediction_path(tmp_path, 0, "validation").unlink()
    store(tmp_path, 1, "validation", np.full((600, 4), np.nan))
    assert (judged(view)["full"]["seeds"], judged(view)["full"]["failed"]) == (1, 2)


def test_without_a_reference_nothing_is_claimed(tmp_path):
    view = ablation(tmp_path, SKILLS)
    set_state(view, "failed", "full", range(3))
    variants = judged(view)
    assert variants["full"]["mean"] is None
    assert variants["weak"]["mean"] > 0
    assert (variants["weak"]["delta"], variants["weak"]["verdict"]) == (None, "unclear")


def test_more_comparisons_widen_the_interval_even_before_they_have_run(tmp_path):
    view = ablation(tmp_path, SKILLS)
    begun = replace(view, trials=[trial for trial in view.trials if trial.variant in ("full", "same")])
    alone = replace(begun, variants=view.variants[:2])
    assert judged(begun)["same"]["detectable"] > judge(alone)[1]["detectable"]


@pytest.mark.parametrize("rows_won", [0, 4])
def test_seeds_that_agree_on_a_handful_of_rows_prove_nothing(tmp_path, rows_won):
    view = ablation(tmp_path, {"full": 2, "other": 2}, rows=40, settings={"metric": "accuracy"})
    for trial in view.trials:
        predicted = view.rows["validation"].labels.copy()
        predicted[:rows_won] = (predicted[:rows_won] + (trial.variant == "full")) % 4
        store(tmp_path, trial.number, "validation", np.eye(4)[predicted])
    other = judged(view)["other"]
    assert other["verdict"] == "unclear"
    assert other["detectable"] > 0.05


def test_the_rare_class_has_its_recall_in_every_variant(tmp_path):
    view = ablation(tmp_path, {"even": 2, "skewed": 2}, 1, changes={"skewed": {"train.rare_class": "科技"}})
    rare = view.rows["validation"].labels == 3
    for trial, variant in zip(view.trials, judge(view), strict=True):
        recall = np.mean(view.predictions(trial, "validation").argmax(1)[rare] == 3)
        assert variant["scores"]["rare_recall"] == pytest.approx(recall)
    assert "rare_recall" not in judge(ablation(tmp_path, SKILLS, 1))[0]["scores"]


def test_equivalence_needs_the_whole_interval_within_the_margin(tmp_path):
    same = judged(ablation(tmp_path, SKILLS, 5))["same"]
    reach = max(map(abs, same["interval"]))
    assert not same["equivalent"] and same["needs"]["rows"] > 600  # no number of seeds shows one point on 600 rows
    wide, narrow = (ablation(tmp_path, SKILLS, 5, settings={"margin": reach * each}) for each in (1.01, 0.99))
    assert [each["equivalent"] for each in judged(wide).values()] == [False, True, False, False]
    assert (judged(wide)["same"]["verdict"], judged(wide)["same"]["needs"]) == ("unclear", None)
    assert not judged(narrow)["same"]["equivalent"] and "“same” is equivalent" in finding(wide, judge(wide))


def test_the_seeds_and_rows_that_it_asks_for_settle_the_question(tmp_path):
    skills, settings = {"full": 2.0, "same": 2.0}, {"margin": 0.03, "metric": "accuracy"}
    needs = judged(ablation(tmp_path, skills, 3, rows=300, settings=settings))["same"]["needs"]
    assert judged(ablation(tmp_path, skills, needs["seeds"], rows=needs["rows"], settings=settings))["same"][
        "equivalent"
    ]
