"""Cross-validation, and samples of the training rows."""

import io
import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score

import msdf
from msdf.search.view import prediction_path
from msdf.training.distributed import DistributedContext
from msdf.training.folds import make_run
from msdf.training.learner import Learner
from msdf.training.sampling import training_rows
from tests.support.plans import plan_of
from tests.support.task_rows import SETTINGS, row_of
from tests.support.whole import assert_whole, finished_trials


def new_run(plan):
    job = plan.searcher.first
    return make_run(job, plan.tokenized.of(job.model).inputs(), DistributedContext(torch.device("cpu")))


def test_each_row_is_scored_once_by_a_model_that_did_not_train_on_it(quick, monkeypatch):
    plan, trained, update = plan_of("train", *quick, "data.folds=3", "train.epochs=1"), {}, Learner.update

    def texts(tokens, rows):
        return {tuple(tokens.take(np.array([row]), 99)[0]) for row in rows}

    def spying(learner, batch, step):
        held = learner.tokens["validation"]
        trained.setdefault(frozenset(texts(held, range(len(held)))), set()).update(
            texts(learner.tokens["train"], batch)
        )
        return update(learner, batch, step)

    monkeypatch.setattr(Learner, "update", spying)
    run, corpus = new_run(plan), plan.tokenized.corpus
    assert [point["epoch"] for point in run.run_until(run.steps)] == [1, 2, 3]
    everything = set().union(*trained)
    assert len(everything) == sum(map(len, trained)) == len(corpus.train)
    assert all(learnt == everything - held for held, learnt in trained.items())
    predicted = run.best_predictions(False)["validation"].argmax(1)
    assert run.best()["validation"]["macro_f1"] == pytest.approx(
        f1_score(corpus.train.labels, predicted, average="macro")
    )
    assert run.inputs.tokens["train"] is run.inputs.tokens["validation"]


@pytest.mark.parametrize("more", [[], ["train.patience=1", "train.evals_per_epoch=4", "train.lr=1e-9"]])
def test_a_checkpoint_within_or_between_folds_changes_nothing(quick, more):
    plan = plan_of("train", *quick, "data.folds=3", "train.epochs=1", *more)
    whole, run = new_run(plan), new_run(plan)
    whole.run_until(whole.steps)
    for step in (2, min(run.evaluation_steps), min(run.evaluation_steps) + 1):
        run.run_until(step)
        torch.save(run.state_dict(), buffer := io.BytesIO())
        (run := new_run(plan)).load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    run.run_until(run.steps)
    for split, expected in whole.best_predictions(True).items():
        assert np.array_equal(run.best_predictions(True)[split], expected)


def test_a_search_prunes_after_a_fold_and_scores_its_model_on_test(quick, tmp_path, in_process):
    space = "search.space={train.weight_decay: [0.01, 900]}"
    summary = msdf.tune(*quick, space, "data.folds=3", "train.lr=2e-3", "train.head_lr=1e-3", out=tmp_path)
    assert_whole(tmp_path, 2)
    assert summary["trials"] == {"complete": 1, "pruned": 1, "failed": 0}
    assert [point["epoch"] for point in finished_trials(tmp_path)[1]["curve"]] == [2]
    assert min(summary[name]["validation"]["accuracy"] for name in ("best", "floor")) > 0.7
    assert summary["best"]["test"]["accuracy"] > 0.7 and set(summary["frozen_encoder"]) == {"validation", "test"}
    assert len(np.load(prediction_path(tmp_path, 0, "validation"))) == summary["data"]["splits"]["train"]


@pytest.mark.parametrize("task", SETTINGS)
def test_every_task_has_folds(task, encoder, tmp_path, in_process):
    draw = random.Random(0)
    job = {"data": {"train": pd.DataFrame(row_of(task, draw) for _ in range(90)), "folds": 2}}
    job |= {"model": {"encoder": encoder, "arch": "cls"}, "train": {"epochs": 1}}
    summary = msdf.train(job, *SETTINGS[task][0], out=tmp_path)
    assert summary["best"]["test"] and all(gain["interval"] for gain in summary["gains"])


def test_samples_of_rows_are_nested_and_stratified(quick):
    plan = plan_of("train", *quick)
    corpus, config = plan.tokenized.corpus, plan.searcher.first.train
    labels = np.repeat([0, 1, 2], [900, 95, 5])
    samples = [training_rows(corpus.task, labels, config.model_copy(update={"rows": n})) for n in (3, 40, 200)]
    assert set(samples[0]) < set(samples[1]) < set(samples[2])
    assert [np.bincount(labels[rows]).tolist() for rows in samples[::2]] == [
        [1, 1, 1],
        pytest.approx([180, 19, 1], abs=1),
    ]
    with pytest.raises(msdf.UserError, match=r"train\.rows is 5,000, but there are 240"):
        plan_of("train", *quick, "train.rows=5000")


def test_a_sweep_of_rows_draws_a_learning_curve(quick, tmp_path, in_process):
    job = [
        *quick,
        "ablation.plan={sweep: {train.rows: [null, 3]}}",
        "ablation.seeds=2",
        "data.folds=2",
        "train.lr=2e-3",
    ]
    everything, few = msdf.ablate(*job, "model.linear_probe=true", out=tmp_path)["variants"]
    assert few["mean"] < everything["mean"] - 0.1 and "by train.rows" in (tmp_path / "report.html").read_text()
