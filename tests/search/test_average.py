"""A search's saved model as the mean of its best trials' weights, and as a refit with the validation rows."""

import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file

import msdf
from msdf.runtime import runner
from msdf.training.finishing import Finisher
from msdf.training.learner import Learner
from tests.support.in_process import at, interrupt
from tests.support.plans import plan_of, play
from tests.support.samples import sample_rows, write_rows
from tests.support.whole import assert_whole, runs_of, summary_of

SPACE = "search.space={model.dropout: {low: 0.1, high: 0.2}}"
WEIGHT = "head.bmha.classify.weight"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [([], [3, 1, 0]), (["search.average=2"], [3, 1]), (["search.average=0"], []), (["search.confirm_top=1"], [])],
)
def test_the_leaders_that_are_close_to_the_winner_are_averaged(quick, settings, expected):
    plan = plan_of("tune", *quick, SPACE, "search.trials=5", "search.confirm_seeds=1", *settings)
    trials = play(plan, lambda trial: [0.75, 0.8, 0.2, 0.9, 0.7, 0.5][trial.number]).trials
    assert [trial.number for trial in plan.searcher.to_average(trials)] == expected
    assert plan.searcher.worth_keeping(trials) >= set(expected)


def test_trials_with_other_weights_are_left_out(quick):
    plan = plan_of("tune", *quick, "search.space={model.gru_size: [8, 16], model.num_heads: [2, 4]}")
    winner, other = plan.searcher.to_average(play(plan).trials)
    assert winner.params["model.gru_size"] == other.params["model.gru_size"]


def test_trials_stored_before_a_key_existed_are_averaged_with_later_ones(quick):
    plan = plan_of("tune", *quick, SPACE, "search.trials=2")
    earlier, later = play(plan).trials
    del earlier.settings["model.mark_shared_tokens"]
    assert plan.searcher.to_average([earlier, later]) == [earlier, later]


@pytest.fixture
def unseen(tmp_path_factory):
    rows = [(f"{text} so", label) for text, label in sample_rows()[:60]]
    return write_rows(tmp_path_factory.mktemp("test") / "test.csv", rows)


@pytest.fixture
def search(quick, unseen, in_process, tmp_path):
    job = [*quick, SPACE, "search.prune=false", "train.lr=3e-3", f"data.test={unseen}"]
    return lambda trials, refit="false", *more: msdf.tune(
        *job, *more, f"search.trials={trials}", f"search.refit={refit}", f"out={tmp_path}"
    )


@pytest.fixture
def own_weights(monkeypatch):
    """By trial, one tensor as it was before the study's end dropped it."""
    found, save_winner = {}, runner.save_winner

    def spying(plan, folder, *rest):
        found.update({int(path.stem): load_file(path)[WEIGHT] for path in folder.out.glob("weights/*")})
        return save_winner(plan, folder, *rest)

    monkeypatch.setattr(runner, "save_winner", spying)
    return found


def test_the_saved_model_is_the_mean_and_the_test_score_is_its_own_as_the_search_grows(
    search, unseen, tmp_path, own_weights
):
    first = search(1)
    summary = search(3)  # trial 0's weights now come from the saved model
    best, saved = summary["best"], load_file(tmp_path / "model/model.safetensors")
    assert sorted(best["average"]["trials"]) == [0, 1, 2]
    assert summary["finding"].startswith("The average of the best 3 of 3 trials")
    np.testing.assert_allclose(saved[WEIGHT], np.mean(list(own_weights.values()), 0), atol=1e-6)
    assert msdf.evaluate(tmp_path, unseen)["scores"] == pytest.approx(best["test"])
    assert "The average of trials" in (tmp_path / "report.html").read_text()
    assert len(runs_of(tmp_path)[0].data.tags["msdf.averaged_trials"].split("-")) == 3
    assert search(3) == assert_whole(tmp_path, 3) == summary
    logged = [load_file(path)[WEIGHT] for path in tmp_path.glob("mlartifacts/**/model.safetensors")]
    assert first["mlflow"]["model_uri"] != summary["mlflow"]["model_uri"]
    assert {each.tobytes() for each in logged} == {own_weights[0].tobytes(), saved[WEIGHT].tobytes()}

    assert search(3, "false", "search.average=6")["best"] == best
    shutil.rmtree(tmp_path / "model")
    assert search(3)["best"]["average"] is None
    assert np.array_equal(load_file(tmp_path / "model/model.safetensors")[WEIGHT], own_weights[best["trial"]])


def test_trials_whose_tensors_differ_in_shape_are_not_averaged(quick, in_process, tmp_path, capsys):
    job = ["model.arch=gat", "search.space={model.num_heads: [2, 4]}", "search.prune=false", "search.refit=false"]
    assert msdf.tune(*quick, *job, f"out={tmp_path}")["best"]["average"] is None
    assert "failed:" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_an_extension_that_is_stopped_still_says_whose_test_score_it_shows(search, tmp_path):
    before = search(2, "true")["best"]
    with at(2, "started", interrupt), pytest.raises(KeyboardInterrupt):
        search(3, "true")
    stopped = summary_of(tmp_path)
    assert stopped["best"]["average"] == before["average"] and stopped["best"]["refit"]
    assert "average of the best 2 of 2 trials, refitted" in stopped["finding"]


@pytest.mark.slow
def test_a_search_is_extended_after_its_encoder_has_moved(quick, encoder, in_process, tmp_path):
    first, second = shutil.copytree(encoder, tmp_path / "here/encoder"), tmp_path / "there/encoder"
    job = [*quick, SPACE, "search.prune=false", "train.lr=1e-9", "train.head_lr=1e-9", f"out={tmp_path}/out"]
    msdf.tune(*job, f"model.encoder={first}", "search.trials=1")
    first.parent.rename(second.parent)
    assert msdf.tune(*job, f"model.encoder={second}", "search.trials=2")["best"]["average"]["trials"] == [0, 1]


@pytest.mark.parametrize("scores", [lambda: {"macro_f1": 0.0}, lambda: None, lambda: bytearray(1 << 60)])
@pytest.mark.slow
def test_a_mean_or_a_refit_that_fails_or_is_clearly_worse_is_not_kept(
    search, tmp_path, monkeypatch, scores, own_weights
):
    monkeypatch.setattr(Finisher, "calibrated", lambda _, weights: (weights, scores()))
    best = search(2, "true")["best"]
    saved, own = load_file(tmp_path / "model/model.safetensors")[WEIGHT], own_weights[best["trial"]]
    assert (best["average"], best["refit"]) == (None, False) and np.array_equal(saved, own)


def test_a_refit_sees_each_training_and_validation_row_in_each_epoch_and_is_done_once(
    search, unseen, tmp_path, monkeypatch
):
    before, seen, update = search(1), Counter(), Learner.update
    temperature = load_file(tmp_path / "model/model.safetensors")["temperature"]

    def counting(learner, batch, step):
        seen.update(tuple(learner.inputs.tokens["train"].take(np.array([row]), 99)[0]) for row in batch)
        return update(learner, batch, step)

    monkeypatch.setattr(Learner, "update", counting)
    after, splits = search(1, "true"), before["data"]["splits"]
    assert search(1, "true") == after == search(1, "null")
    assert len(seen) == splits["train"] + splits["validation"] and set(seen.values()) == {after["best"]["epoch"]}
    assert after["best"]["refit"] and "refitted with the validation rows" in after["finding"]
    assert after["best"]["validation"] == before["best"]["validation"]
    assert msdf.evaluate(tmp_path, unseen)["scores"] == pytest.approx(after["best"]["test"]) != before["best"]["test"]
    assert load_file(tmp_path / "model/model.safetensors")["temperature"] == temperature
    assert after["mlflow"]["model_uri"] != before["mlflow"]["model_uri"]
    assert search(1, "false")["best"] == before["best"]


@pytest.mark.parametrize(
    ("settings", "trains_here", "expected"),
    [([], True, True), ([], False, False), (["data.test_share=0"], True, False), (["search.refit=true"], False, True)],
)
def test_by_default_only_a_local_search_with_a_test_split_refits(quick, settings, trains_here, expected):
    assert plan_of("tune", *quick, *settings).searcher.wants_refit(trains_here) == expected
