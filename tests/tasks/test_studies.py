"""Each task through every verb, on data that a random encoder learns in a few steps."""

import csv
import io
import json
import random

import numpy as np
import pandas as pd
import pytest

import msdf
from msdf.config.schema import DataConfig
from msdf.serving.files import file_texts, write_predictions
from tests.support.in_process import at, interrupt
from tests.support.task_rows import SETTINGS, row_of
from tests.support.whole import assert_whole

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=pytest.mark.slow if task in ("pair", "positive") else ()) for task in SETTINGS]
)
def test_a_stopped_search_goes_on_and_its_model_gives_the_reported_scores(task, encoder, tmp_path):
    draw, out, (settings, metric, least) = random.Random(0), tmp_path / "out", SETTINGS[task]
    frames = {
        split: pd.DataFrame(row_of(task, draw) for _ in range(rows)) for split, rows in (("train", 400), ("test", 80))
    }
    for split, frame in frames.items():
        frame.to_json(tmp_path / f"{split}.jsonl", orient="records", lines=True)
    test = tmp_path / "test.jsonl"
    job = [f"data.train={tmp_path}/train.jsonl", f"data.test={test}", f"model.encoder={encoder}", *settings]
    job += ["train.epochs=3", "train.batch_size=16", "train.lr=2e-3"]
    with at(1, "point", interrupt), pytest.raises(KeyboardInterrupt):
        msdf.tune(*job, "search.trials=2", "search.refit=true", out=out)
    summary = msdf.tune(*job, "search.trials=2", "search.refit=true", out=out)
    best = assert_whole(out, 2)["best"]
    assert summary["metric"] == metric and best["test"][metric] > least
    assert len(summary["gains"]) == 3 and all(gain["interval"] for gain in summary["gains"][1:])
    assert msdf.evaluate(out, test)["scores"] == pytest.approx(best["test"], rel=1e-4)
    assert "Where it goes wrong" in msdf.report(out).read_text()

    model, frame = msdf.load(out), frames["test"]
    texts = list(zip(frame["text"], frame["reply"], strict=True)) if task == "pair" else frame["text"]
    answers = model.predict(texts)
    assert answers == [next(iter(row.values())) for row in msdf.predict(out, test)]
    assert model.predict_proba(texts).shape == (80, len(model.labels))
    assert (model.threshold is not None) == (task in ("multi_label", "positive"))
    if task == "regression":
        assert np.abs(answers - frame["label"]).mean() == pytest.approx(best["test"]["mae"], rel=1e-4)
    write_predictions(model, file_texts(model, str(test), DataConfig())[0], table := io.StringIO(), probabilities=True)
    header, *rows = csv.reader(io.StringIO(table.getvalue()))
    assert {len(row) for row in rows} == {len(header)}
    if task == "multi_label":
        assert [json.loads(row[0]) for row in rows] == answers and [] in answers

    from msdf.tracking.flavor import _load_pyfunc

    served = _load_pyfunc(str(out)).predict(frame.rename(columns={"reply": "pair"})).iloc[:, 0].tolist()
    assert (list(map(json.loads, served)) if task == "multi_label" else served) == answers

    plan = "ablation.plan={common: {model.arch: cls}, learns: {}, stuck: {train.weight_decay: 300}}"
    variants = msdf.ablate(*job, plan, "train.epochs=1", "ablation.seeds=2", "ablation.split=test", out=tmp_path / "a")[
        "variants"
    ]
    assert variants[1]["interval"][0] < variants[1]["delta"] < variants[1]["interval"][1]
