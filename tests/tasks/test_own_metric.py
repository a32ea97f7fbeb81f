"""A metric of the user's own, against scikit-learn's scores of the saved model."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import msdf
from msdf.analysis.verdicts import compare_models
from msdf.tasks.classification import Classification
from msdf.tasks.own_metric import OwnMetric
from tests.support.samples import sample_rows, write_rows
from tests.support.task_rows import SETTINGS, row_of
from tests.support.whole import assert_whole

SOURCE = """
def cost(y_true, y_pred):
    return (5 * ((y_true == "tool") & (y_pred != "tool")) + (y_true != y_pred)).mean()

def loss(y_true, y_pred, probabilities):
    return abs(y_true - y_pred).mean() + 0 * probabilities.sum()

def hits(y_true, y_pred):
    return int((y_true & y_pred).sum()) / int(y_pred.sum())

def picky(y_true, y_pred):
    assert len(set(y_true)) == 2
    return (y_true == y_pred).mean()

def flat(y_true, y_pred):
    return 1

def broken(y_true):
    return 1
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def test_it_leads_a_search_and_its_stored_code_needs_trust(quick, file, tmp_path, in_process, monkeypatch):
    test, out = write_rows(tmp_path / "test.csv", rows := sample_rows(60, seed=3)), tmp_path / "out"
    job = [*quick, f"data.test={test}", f"search.metric={file}:cost", "search.trials=3", f"out={out}"]
    assert "Lower is better" in " ".join(msdf.check(*job)["data"]["notes"])
    summary = msdf.tune(*job, "search.prune=false")
    best = assert_whole(out, 3)["best"]
    assert best["validation"]["own_cost"] == min(line["validation"]["own_cost"] for line in summary["history"])
    texts, labels = map(np.array, zip(*rows, strict=True))
    wrong = np.array(msdf.load(out).predict(texts)) != labels
    assert best["test"]["own_cost"] == pytest.approx((wrong + 5 * (wrong & (labels == "tool"))).mean())
    assert best["test_interval"][0] < best["test"]["own_cost"] < best["test_interval"][1]
    assert all(gain["interval"] for gain in summary["gains"][1:])
    assert msdf.check(out / "trials/0.yaml", command="train")["metric"] == "own_cost"

    file.write_text(SOURCE.replace("5 *", "2 *"))
    with pytest.raises(msdf.UserError, match=r"the code of search\.metric"):
        msdf.tune(*job)
    assert msdf.evaluate(out, test)["scores"] == pytest.approx(best["test"]) and msdf.report(out).exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    with pytest.raises(msdf.UserError, match="--trust-code"):
        msdf.report(out)
    assert "own_cost" not in msdf.evaluate(out, test)["scores"]
    assert msdf.evaluate(out, test, trust_code=True)["metric"] == "own_cost"


@pytest.mark.parametrize(
    ("task", "name", "same_as"), [("regression", "loss", "mae"), ("multi_label", "hits", "micro_precision")]
)
def test_other_tasks_give_it_their_answers(task, name, same_as, encoder, file, tmp_path, in_process):
    draw = random.Random(0)
    job = {"data": {"train": pd.DataFrame(row_of(task, draw) for _ in range(120))}, "model": {"encoder": encoder}}
    job["ablation"] = {"plan": {"a": {}, "b": {"train.lr": 1e-3}}, "seeds": 2, "metric": f"{file}:{name}"}
    for variant in msdf.ablate(job, *SETTINGS[task][0], "train.epochs=1", out=tmp_path / "out")["variants"]:
        assert variant["mean"] == variant["scores"][f"own_{name}"] == pytest.approx(variant["scores"][same_as])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["search.metric={file}:flat"], "Set search.direction"),
        (["search.metric={file}:broken"], r"failed with TypeError.*\(y_true, y_pred\)"),
        (["search.metric={file}:other"], "has no function 'other'. It defines cost"),
        (["search.metric=lost.py:cost"], "search.metric: cannot load"),
        (["search.direction=minimize"], "is for your own metric"),
    ],
)
def test_mistakes_are_told_before_training(quick, file, settings, message):
    with pytest.raises(msdf.UserError, match=message):
        msdf.check(*quick, *(each.format(file=file) for each in settings))


def test_scikit_learns_functions_work_by_name(file):
    task, targets = Classification(["a", "b", "c"]), np.arange(90) % 3
    chances = np.random.default_rng(0).dirichlet([1, 1, 1], 90)
    for name, mode in {"matthews_corrcoef": "max", "zero_one_loss": "min"}.items():
        own = OwnMetric.fitted(f"sklearn.metrics:{name}", None, task, targets)
        assert (own.mode, own.score(task, targets, chances)) == (
            mode,
            getattr(metrics, name)(targets, chances.argmax(1)),
        )


def test_samples_on_which_it_raises_are_left_out(file):
    task, targets = Classification(["a", "b"]), np.arange(200) // 199
    predictions = np.eye(2)[targets ^ (np.arange(200) % 5 == 0)]
    measured = OwnMetric.fitted(f"{file}:picky", None, task, targets).measure(task, targets, predictions)
    assert measured.interval((-np.inf, np.inf)) == pytest.approx(
        task.interval(targets, predictions, "accuracy"), abs=0.015
    )


def test_its_intervals_hold_the_true_score(file, monkeypatch):
    monkeypatch.setattr("msdf.tasks.intervals.RESAMPLES", 100)
    random, plain = np.random.default_rng(0), Classification(["other", "tool"])

    def sample(rows):
        targets = (random.random(rows) < 0.2).astype(int)
        return targets, np.eye(2)[targets ^ (random.random(rows) < 0.1)]

    task = replace(plain, own=OwnMetric.fitted(f"{file}:cost", None, plain, sample(300)[0]))
    measured = [task.measure(*sample(300), "own_cost") for _ in range(100)]
    intervals = [each.interval((-np.inf, np.inf)) for each in measured]
    assert np.mean([low < 0.1 * (1 + 5 * 0.2) < high for low, high in intervals]) >= 0.9
    pairs = pairwise(measured)
    assert np.mean([compare_models(*pair, "own_cost", 1).verdict != "unclear" for pair in pairs]) <= 0.1
