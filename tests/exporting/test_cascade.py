"""`export --cascade`, through ONNX Runtime and Transformers, against the saved model."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import transformers

import msdf
from msdf import api
from msdf.exporting import cascade
from tests.exporting.test_export import run_example, through_onnx_runtime, trained
from tests.serving.studies import command, study
from tests.support.samples import FILLER, TOPICS, WORDS, sample_rows, write_rows


def some_texts(count, seed):
    """Half have one topic, and half mix all three."""
    draw = random.Random(seed)
    mixed = [" ".join(draw.choices(WORDS, k=draw.randint(3, 14))) for _ in range(count // 2)]
    return [text for text, _ in sample_rows(count // 2, seed)] + mixed


@pytest.fixture(scope="module", params=[2, 3])
def model(request, encoder, tmp_path_factory):
    rows = [row for row in sample_rows() if row[1] in list(TOPICS)[: request.param]]
    settings = {"data.train": pd.DataFrame(rows, columns=["text", "label"]), "model.encoder": encoder}
    folder = tmp_path_factory.mktemp("cascade") / "model"
    api.train_here(folder, settings | {"train.lr": 2e-3, "train.epochs": 8, "model.arch": "cls"})
    return msdf.load(folder)


def test_sure_texts_get_the_models_label_and_the_others_its_very_scores(model, tmp_path):
    share = msdf.export(model.folder, tmp_path, cascade=some_texts(1500, 1))["change"]["cascade"]
    texts = some_texts(1000, 2)
    found, expected = through_onnx_runtime(tmp_path, texts)[0], model.predict_proba(texts)
    answered = np.abs(found - expected).max(1) > 1e-5
    assert 0.2 < share < 0.98 and answered.mean() == pytest.approx(share, abs=0.1)
    assert (found.argmax(1) == expected.argmax(1)).mean() > 0.98
    assert found[answered].max(1).mean() == pytest.approx(expected[answered].max(1).mean(), abs=0.03)
    for rows in (np.flatnonzero(kind)[:size] for kind in (answered, ~answered) for size in (1, 5)):
        assert through_onnx_runtime(tmp_path, [texts[row] for row in rows])[0] == pytest.approx(found[rows], abs=1e-5)
    odd = ["", "完全に 知らない 言葉"]
    assert msdf.load(tmp_path).predict_proba(odd) == pytest.approx(model.predict_proba(odd), abs=1e-5)


@pytest.mark.parametrize("model", [3], indirect=True)
def test_with_int8_it_is_measured_and_runs_in_the_pipeline(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "texts.txt").write_text("\n".join(some_texts(800, 1)))
    rows = write_rows(tmp_path / "rows.csv", sample_rows(100, seed=3))
    options = "--int8", "--cascade", tmp_path / "texts.txt", "--rows", rows, "--json"
    change = json.loads(command("export", model.folder, tmp_path / "onnx", *options).out)["change"]
    assert change["after"] == pytest.approx(msdf.evaluate(tmp_path / "onnx", rows)["scores"]["macro_f1"], abs=0.011)
    assert change["after"] == pytest.approx(change["before"], abs=0.03)
    assert f"about {change['cascade']:.0%}" in (tmp_path / "onnx/README.md").read_text()
    assert run_example(tmp_path / "onnx")

    assert msdf.export(model.folder, tmp_path / "out", "transformers", cascade=tmp_path / "texts.txt")["remote_code"]
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "out"), trust_remote_code=True)
    texts = ["apple pear plum", "the saw near some fog and melon"]
    assert [each["label"] for each in pipeline(texts)] == model.predict(texts)


def test_a_rare_class_is_not_given_up():
    answers, own = (np.arange(1000) % 200 == 100).astype(int), np.zeros(1000, int)
    confidence = np.linspace(1, 0.5, 1000)  # the first of the 5 rare texts is the 101st surest
    assert 90 <= (confidence > cascade._least_confidence(confidence, own, answers)).sum() <= 100


@pytest.mark.parametrize("model", [3], indirect=True)
def test_answers_that_words_do_not_explain_get_no_cascade(model, tmp_path):
    taught = np.random.default_rng(0).dirichlet([1, 1, 1], 600)
    msdf.export(model.folder, tmp_path)
    exported, before = msdf.load(tmp_path), (tmp_path / "model.onnx").read_bytes()
    exported.predict_proba = lambda _: taught
    assert cascade.add_cascade(exported, some_texts(600, 1), tmp_path / "model.onnx") == 0
    assert (tmp_path / "model.onnx").read_bytes() == before


@pytest.mark.parametrize("model", [3], indirect=True)
def test_it_never_learns_from_the_rows_that_judge_it(model, tmp_path):
    rows = write_rows(tmp_path / "rows.csv", sample_rows(600))
    with pytest.raises(msdf.UserError, match=r"needs 500 different texts .* got 0"):
        msdf.export(model.folder, tmp_path / "out", cascade=rows, rows=rows)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("task", ["regression", "multi_label", "pair", "positive"])
def test_other_tasks_are_refused(task, encoder, tmp_path):
    with pytest.raises(msdf.UserError, match="one text with one class"):
        msdf.export(trained(tmp_path / "model", encoder, task).folder, tmp_path / "out", cascade=some_texts(600, 1))


@pytest.mark.parametrize("model", [3], indirect=True)
def test_a_file_that_lacks_a_class_is_refused(model, tmp_path):
    texts = some_texts(1500, 1)
    others = [text for text, label in zip(texts, model.predict(texts), strict=True) if label != "weather"]
    with pytest.raises(msdf.UserError, match="takes 0 as 'weather'"):
        msdf.export(model.folder, tmp_path / "out", cascade=others)
    with pytest.raises(msdf.UserError, match="takes a file"):
        msdf.export(model.folder, tmp_path / "out", cascade=True)
    assert not list(tmp_path.iterdir())


def test_it_learns_from_the_part_of_a_long_text_that_the_model_reads(encoder, tmp_path):
    draw = random.Random(0)
    rows = [(" ".join([*draw.choices(FILLER, k=20), *TOPICS[label][:3]]), label) for label in list(TOPICS) * 200]
    settings = {"data.train": pd.DataFrame(rows, columns=["text", "label"]), "train.long_texts": "start_and_end"}
    model = trained(tmp_path / "model", encoder, **settings, **{"train.lr": 2e-3})
    file = tmp_path / "texts.csv"
    pd.DataFrame(rows, columns=["a", "b"]).to_csv(file, index=False)
    printed = command("export", model.folder, tmp_path / "out", "--cascade", file, "data.text=a", "--json").out
    assert json.loads(printed)["change"]["cascade"] > 0.9


def test_a_cross_validated_study_can_give_its_training_file(quick, tmp_path):
    file = write_rows(tmp_path / "rows.csv", sample_rows(800))
    settings = f"data.train={file}", "data.folds=2", "data.test_share=0.1", "train.epochs=1", "train.lr=2e-3"
    study(msdf.train, tmp_path / "study", *quick, *settings)
    change = msdf.export(tmp_path / "study", tmp_path / "out", cascade=file)["change"]
    assert change["cascade"] > 0.1 and "has trained on its validation rows" in change["sentence"]
