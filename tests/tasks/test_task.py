import pickle
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import msdf
import msdf.tasks
from msdf.config.schema import Job
from msdf.errors import UserError
from msdf.tasks.classification import Classification
from msdf.tasks.task import load_task, task_classes
from tests.support.samples import TOPICS, sample_rows, write_rows

LEVELS = {"fruit": 10, "tool": 20, "weather": 30}


@pytest.fixture
def toy_task(tmp_path, monkeypatch):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "toy.py").write_text(Path(__file__).with_name("toy_regression.py").read_text())
    monkeypatch.setattr(msdf.tasks, "__path__", [*msdf.tasks.__path__, str(folder)])
    task_classes.cache_clear()
    yield
    task_classes.cache_clear()
    sys.modules.pop("msdf.tasks.toy", None)


@pytest.fixture
def scores_file(tmp_path):
    """More different scores than a classification may have classes."""
    noise = random.Random(0)
    rows = [(text, f"{LEVELS[topic] + noise.uniform(-1, 1):.4f}") for text, topic in sample_rows(1200)]
    return write_rows(tmp_path / "scores.csv", rows)


@pytest.fixture
def overrides(toy_task, in_process, scores_file, encoder, tmp_path):
    data = [f"data.train={scores_file}", "data.task=toy", f"out={tmp_path / 'study'}"]
    return [*data, f"model.encoder={encoder}", "model.arch=cls", "train.epochs=3", "train.lr=3e-3"]


def test_a_new_task_is_one_file(overrides, scores_file, tmp_path):
    out = tmp_path / "study"
    summary = msdf.train(None, *overrides)
    best, (low, high) = summary["best"], summary["best"]["test_interval"]
    assert (summary["metric"], summary["mlflow"]["error"]) == ("mae", None)
    assert low < best["test"]["mae"] < high < 5  # the mean alone would miss by about 7
    assert summary["floor"]["test"]["mae"] < 5

    (out / "report.html").unlink()
    msdf.report(out)
    page = (out / "report.html").read_text()
    assert "TF-IDF with ridge regression" in page and "accuracy" not in page.lower()

    texts = [f"the {' '.join(words[:3])}" for words in TOPICS.values()]
    values = msdf.load(out).predict(texts)
    assert values == pytest.approx(list(LEVELS.values()), abs=5)
    assert list(msdf.predict(out, scores_file)[0]) == ["value"]
    result = msdf.evaluate(out, scores_file)
    assert (result["rows"], list(result["scores"])) == (1200, ["mae", "mse"])
    assert result["interval"][0] < result["scores"]["mae"] < result["interval"][1] < 5

    from msdf.tracking.flavor import _load_pyfunc

    served = _load_pyfunc(str(out)).predict(pd.DataFrame({"text": texts}))
    assert served.to_dict("list") == {"value": values}

    msdf.export(out, tmp_path / "exported")
    assert msdf.load(tmp_path / "exported").predict(texts) == pytest.approx(values, abs=1e-3)


def test_a_search_follows_a_new_tasks_direction(overrides):
    space = "search.space={train.weight_decay: [0.0, 0.1, 100.0]}"
    summary = msdf.tune(None, *overrides, "data.max_rows=200", "search.trials=3", "search.prune=false", space)
    assert summary["best"]["validation"]["mae"] == min(trial["validation"]["mae"] for trial in summary["history"])


@pytest.mark.slow
def test_an_ablation_judges_a_new_task(overrides):
    plan = {"trained": {}, "stuck": {"train.weight_decay": 300.0}}
    summary = msdf.ablate(None, *overrides, ablation={"plan": plan, "seeds": 3})
    assert [variant["verdict"] for variant in summary["variants"]] == ["reference", "worse"]


def test_a_new_task_refuses_the_keys_of_classes(overrides):
    with pytest.raises(UserError, match="do not apply to toy"):
        msdf.train(None, *overrides, "train.remedy=focal")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"data": {"task": "toys"}}, "data.task is 'toys', but it should be 'classification', .* or 'toy'"),
        ({"data": {"task": "toy"}, "search": {"metric": "macro_f1"}}, "should be 'mae' or 'mse'"),
        (
            {"data": {"task": "classification"}, "ablation": {"metric": "mae"}},
            "ablation.metric is 'mae', but it should be 'accuracy', ",
        ),
    ],
)
def test_names_are_checked_against_the_task(toy_task, job, message):
    with pytest.raises(UserError, match=message):
        Job.model_validate(job)


def test_a_task_survives_pickling_and_saving():
    task = Classification(["a", "b"])
    assert pickle.loads(pickle.dumps(task)) == load_task(task.labels, task.saved()) == task


def test_a_model_without_a_task_is_a_classifier_and_one_with_an_unknown_task_is_refused():
    assert load_task(["a", "b"], None) == Classification(["a", "b"])
    with pytest.raises(UserError, match="no task 'ranking'"):
        load_task(["a"], {"name": "ranking"})


def test_finding_the_tasks_imports_nothing_heavy():
    program = """
import sys
from msdf.tasks.task import task_classes
task_classes()
assert not {"torch", "scipy", "sklearn", "pyarrow", "pandas", "datasets", "ray", "optuna", "mlflow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
