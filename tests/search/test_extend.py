"""How a search spends its trials: first near the recipe, then more steps for its leader."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import msdf
from msdf.search.controller import Controller
from msdf.search.folder import StudyFolder
from msdf.search.storage import Storage
from msdf.training.learner import Learner
from tests.support.in_process import at, interrupt
from tests.support.plans import plan_of, play
from tests.support.whole import assert_whole, finished_trials


@pytest.fixture(scope="module")
def open_ended(quick):
    return [setting for setting in quick if not setting.startswith("train.")]


def test_the_first_trials_move_one_rate_at_a_time_and_draw_the_other_keys(quick):
    recipe, *moved = (trial.params for trial in play(plan_of("tune", *quick, "search.trials=4")).trials)
    keys = ("train.lr", "train.head_lr", "train.max_length")
    np.testing.assert_allclose(
        [[each[key] / recipe[key] for key in keys] for each in moved], [[2, 1, 1], [1, 2.5, 1], [0.5, 1, 1]]
    )
    assert len({each["model.dropout"] for each in [recipe, *moved]}) == 4


def played(plan, folder, scores, seconds=0.0):
    """Through the controller, with trials that end at once."""
    folder.begin({})
    storage = Storage(None, "macro_f1")
    controller = Controller(plan.job, plan.searcher, storage, folder)
    while spec := controller.next_trial():
        trial, epochs = storage[spec["number"]], plan.searcher.first.train.epochs
        share = 1 if trial.continues is None else 1 / 3
        thirds = 3 + trial.settings["train.restarts"]
        storage.add_point(trial.number, {"step": thirds, "epoch": epochs * thirds / 3}, share * seconds)
        controller._started -= share * seconds
        controller._finish(trial.number, "complete", validation={"macro_f1": scores[trial.number]})
    return [trial.continues for trial in storage.trials]


def test_a_leader_is_extended_for_as_long_as_that_helps(open_ended, tmp_path):
    scores = [0.5, 0.7, 0.6, 0.5, 0.5, 0.8, 0.8, 0.9, 0.1, 0.1]
    found = played(plan_of("tune", *open_ended, "search.trials=10"), StudyFolder(tmp_path), scores)
    assert found == [*[None] * 5, 1, 5, None, 7, None]


def test_minutes_that_are_too_few_for_a_new_trial_go_to_the_leaders(open_ended, tmp_path):
    plan = plan_of("tune", *open_ended, "search.minutes=30", "search.refit=false", "search.average=2")
    assert played(plan, StudyFolder(tmp_path), [0.5, 0.7, 0.7, 0.5], seconds=630) == [None, None, 1, 0]


@pytest.mark.parametrize(
    "setting",
    [
        "train.epochs=3",
        "train.patience=2",
        "search.extend=false",
        "search.space={model.num_heads: [1, 2, 4, 8], train.batch_size: [8, 16]}",
    ],
)
def test_a_length_or_a_grid_that_the_user_chose_is_kept(open_ended, tmp_path, setting):
    assert (
        played(plan_of("tune", *open_ended, "search.trials=7", setting), StudyFolder(tmp_path), [0.5] * 7) == [None] * 7
    )


def test_an_extension_takes_only_its_own_steps_and_equals_its_job_run_alone(
    open_ended, encoder, in_process, tmp_path, monkeypatch
):
    steps, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, batch, step: steps.append(step) or update(self, batch, step))
    search = [
        *open_ended,
        "search.trials=6",
        "search.refit=false",
        "search.metric=loss",
        "search.average=6",
        "train.epoch_margin=1000",
    ]
    with at(5, "started", interrupt), pytest.raises(KeyboardInterrupt):
        msdf.tune(*search, out=tmp_path / "search")
    shutil.copytree(tmp_path / "search", tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoints"))
    steps.clear()
    msdf.tune(*search, out=tmp_path / "search")
    trials = finished_trials(tmp_path / "search")
    extension, earlier = trials[5], trials[trials[5]["continues"]]
    assert steps == list(range(earlier["curve"][-1]["step"], extension["curve"][-1]["step"]))
    assert_whole(tmp_path / "search", 6)

    elsewhere = shutil.copytree(encoder, tmp_path / Path(encoder).name)
    msdf.tune(*search, f"model.encoder={elsewhere}", out=tmp_path / "moved")
    msdf.train(tmp_path / "search/trials/5.yaml", out=tmp_path / "alone")
    for again in (finished_trials(tmp_path / "moved")[5], finished_trials(tmp_path / "alone")[0]):
        assert again["curve"][-1]["validation"] == extension["curve"][-1]["validation"]
        assert (again["validation"], again["best_epoch"]) == (extension["validation"], extension["best_epoch"])
