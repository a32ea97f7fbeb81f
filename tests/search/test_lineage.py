"""Going on from an earlier search or a saved model, comparing models, and auditing labels."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score

import msdf
from msdf import api
from msdf.config.request import parse_overrides
from msdf.search.lineage import seen_by
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from tests.serving.studies import command, study
from tests.support.plans import plan_of, play
from tests.support.samples import sample_rows, write_rows

OLD = sample_rows()
NEW = [row for row in sample_rows(240, seed=1) if row[0] not in dict(OLD)]


@pytest.fixture(scope="module")
def earlier(quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("earlier")
    study(
        msdf.tune,
        out,
        *quick,
        "model.arch=cnn",
        "model.filters=8",
        "search.trials=4",
        "train.lr=2e-3",
        "search.refit=false",
    )
    return out


def test_a_search_begins_with_the_earlier_best_and_needs_its_folder_only_once(quick, earlier, tmp_path, in_process):
    copy, table = shutil.copytree(earlier, tmp_path / "copy"), msdf.trials(earlier)
    job = [*quick, "model.arch=cnn", f"data.train={write_rows(tmp_path / 'new.csv', NEW)}", f"search.start_from={copy}"]
    first = msdf.tune(*job, "search.trials=1", out=tmp_path / "out")["history"][0]["params"]
    best = table.loc[table["validation.macro_f1"].idxmax()]
    assert (first["train.head_lr"], first["model.dropout"]) == (best["train.head_lr"], best["model.dropout"])
    shutil.rmtree(copy)
    assert len(msdf.tune(*job, "search.trials=2", out=tmp_path / "out")["history"]) == 2
    with pytest.raises(msdf.UserError, match=r"search\.start_from: .* is not a study's folder"):
        msdf.check(*job)


def test_the_sampler_learns_from_the_earlier_trials(quick, monkeypatch):
    dropouts = np.linspace(0.5, 0, 40)
    past = [{"params": {"model.dropout": each}, "rank": 2 * each} for each in dropouts.tolist()]
    monkeypatch.setattr("msdf.search.search.earlier_trials", lambda _: past)
    job = [*quick, "search.space={model.dropout: {low: 0, high: 0.5}}", "search.trials=9", "search.start_from=x"]
    trials = play(plan_of("tune", *job), lambda trial: trial.params["model.dropout"]).trials
    assert np.median([trial.params["model.dropout"] for trial in trials[4:]]) > 0.42


@pytest.mark.parametrize("renamed", [{}, {"tool": "zz new"}])
def test_a_saved_model_goes_on_from_its_weights(earlier, tmp_path, renamed):
    file = write_rows(tmp_path / "new.csv", [(text, renamed.get(label, label)) for text, label in NEW])
    plan = plan_of("train", f"data.train={file}", f"model.encoder={earlier}", "train.max_length=20")
    job, corpus, old = plan.searcher.first, plan.tokenized.corpus, msdf.load(earlier)
    assert (job.model.arch, job.model.options.filters) == ("cnn", 8)
    learner = Learner(job, plan.tokenized.of(job.model).inputs(), DistributedContext(torch.device("cpu")))
    short = np.flatnonzero(learner.tokens["validation"].lengths <= old.max_length)
    ours = learner.predict("validation", short)[0][:, [corpus.labels.index(name) for name in ("fruit", "weather")]]
    theirs = old.predict_proba(corpus.validation.texts.take(short).to_pylist())[:, [0, 2]]
    odds = np.log(theirs[:, 0] / theirs[:, 1]) * old.model.temperature.item()
    assert np.log(ours[:, 0] / ours[:, 1]) == pytest.approx(odds, abs=1e-3)


def test_rows_that_a_saved_model_trained_on_are_never_scored(quick, earlier, tmp_path, in_process):
    learnt = set(plan_of("train", *quick).tokenized.corpus.train.texts.to_pylist())
    both = write_rows(tmp_path / "both.csv", [(text.upper(), label) for text, label in OLD] + NEW)
    job = [f"data.train={both}", f"model.encoder={earlier}/model", "train.epochs=1"]
    test = write_rows(tmp_path / "test.csv", OLD[:50] + NEW[:20])
    for more in ([], [f"data.test={test}"]):
        corpus = plan_of("train", *job, *more).tokenized.corpus
        assert not learnt & {
            text.lower() for split in (corpus.validation, corpus.test) for text in split.texts.to_pylist()
        }
    assert corpus.report.dropped["test text that model.encoder has trained on"] == len(learnt & dict(OLD[:50]).keys())
    plan = f"ablation.plan={{new: {{}}, old: {{model.encoder: {earlier}}}}}"
    for attempt in ([*job, "data.folds=3"], [*quick, "seed=1", plan]):
        with pytest.raises(msdf.UserError, match="has trained on"):
            msdf.check(*attempt)

    msdf.train(f"data.train={write_rows(tmp_path / 'new.csv', NEW)}", *job[1:], out=tmp_path / "second")
    with pytest.raises(msdf.UserError, match=r"second' has trained on 240 of these 300 rows"):
        msdf.compare(tmp_path / "second", earlier, rows=write_rows(tmp_path / "old.csv", OLD))


def test_compare_gives_paired_verdicts(quick, earlier, tmp_path, in_process):
    weak = msdf.train(*quick, "model.arch=cls", "train.lr=1e-9", "train.head_lr=1e-9", out=tmp_path / "weak")
    assert msdf.compare(earlier, tmp_path / "weak")["models"][1]["scores"] == pytest.approx(
        weak["best"]["test"], rel=1e-4
    )
    frame = pd.DataFrame(NEW, columns=["text", "label"])
    (tmp_path / "weak/model/seen.npy").unlink()  # as 0.1.0 saved it: its data is read again
    result = msdf.compare(earlier, tmp_path / "weak", earlier / "model", rows=frame, metric="accuracy")
    assert [each["verdict"] for each in result["models"]] == ["reference", "worse", "unclear"]
    assert result["models"][0]["score"] == accuracy_score(frame["label"], msdf.load(earlier).predict(frame))
    printed = command("compare", earlier, tmp_path / "weak", "--rows", write_rows(tmp_path / "new.csv", NEW))
    assert "worse" in printed.out
    assert "has trained on 240" in command("compare", tmp_path / "weak", earlier, quick[0].replace("train", "test")).err


def test_compare_refuses_scores_that_measure_other_things(quick, tmp_path):
    for name in ("fruit", "tool"):
        api.train_here(tmp_path / name, parse_overrides([*quick, "train.epochs=1", f"data.positive={name}"]))
    models, frame = (tmp_path / "fruit", tmp_path / "tool"), pd.DataFrame(NEW, columns=["text", "label"])
    with pytest.raises(msdf.UserError, match="differ in the class that matters"):
        msdf.compare(*models, rows=frame)
    assert msdf.compare(*models, rows=frame, metric="accuracy")["rows"] == len(NEW)
    (tmp_path / "tool/seen.npy").unlink()  # and it has no study to show that its file is unchanged
    assert len(seen_by(tmp_path / "tool")) == len(OLD)


def test_audit_puts_flipped_labels_first_with_their_rows(encoder, tmp_path):
    fruit, tool = ("apple", "pear", "plum"), ("saw", "drill", "chisel")
    rows = [(f"{(fruit, tool)[n % 2][n % 3]} {n}", ("fruit", "tool")[n % 2]) for n in range(120)]
    rows[3], rows[4], rows[50] = (rows[3][0], ""), ("=saw 7", "fruit"), (rows[50][0], "tool")
    printed = command("audit", write_rows(tmp_path / "data.csv", rows), f"model.encoder={encoder}").rows
    assert len(printed) == 119 and {
        (row["row"], row["label"], row["suggested"], row["text"]) for row in printed[:2]
    } == {
        ("5", "fruit", "tool", "'=saw 7"),
        ("51", "tool", "fruit", rows[50][0]),
    }


def test_audit_takes_all_of_a_studys_data_and_none_of_its_code(earlier, tmp_path):
    header = json.loads((earlier / "study.json").read_text())
    header["job"]["data"]["max_rows"], header["job"]["search"]["metric"] = 50, "lost.py:score"
    (tmp_path / "study.json").write_text(json.dumps(header))
    assert sorted(row["row"] for row in msdf.audit(tmp_path)) == list(range(1, 301))
