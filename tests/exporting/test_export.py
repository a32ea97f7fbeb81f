"""Exported folders, through ONNX Runtime and Transformers themselves, against the saved model."""

import json
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import msdf
from msdf import api
from msdf.exporting import int8
from msdf.models.heads.options import BUILT_IN
from tests.serving.studies import command, study
from tests.support.encoders import DEBERTA_V3, save_decoder, save_encoder
from tests.support.samples import WORDS, sample_rows, write_rows
from tests.support.task_rows import SETTINGS, row_of

_draw = random.Random(5)
TEXTS = [" ".join(_draw.choices(WORDS, k=size)) for size in (0, 1, 2, 7, 3, 12, 40, 5)]
PAIRS = list(zip(TEXTS[:6], TEXTS[:3] * 2, strict=True))
FEW_STEPS = {"train.epochs": 1, "train.head_lr": 5e-3, "train.max_length": 16, "data.test_share": 0}


def trained(folder, encoder, task=None, **settings):
    draw = random.Random(0)
    rows = [row_of(task or "positive", draw) for _ in range(70)]
    own = dict(each.split("=") for each in SETTINGS[task][0]) if task else {}
    api.train_here(folder, FEW_STEPS | {"data.train": pd.DataFrame(rows), "model.encoder": encoder} | own | settings)
    return msdf.load(folder, trust_code=True)


def through_onnx_runtime(folder, texts):
    encodings = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {given.name: [getattr(each, fields[given.name]) for each in encodings] for given in session.get_inputs()}
    return session.run(None, inputs)[0], list(inputs)


def assert_exports(model, folder, texts=TEXTS):
    msdf.export(model.folder, folder, trust_code=True)
    for part in (texts, texts[:1], texts[2:5]):
        found, inputs = through_onnx_runtime(folder, part)
        assert found == pytest.approx(model.predict_proba(part), rel=1e-4, abs=1e-5)
    return inputs


def run_example(folder):
    """In a Python that can import neither torch nor msdf."""
    example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    hidden = "import sys; sys.modules.update(dict.fromkeys(['torch', 'msdf', 'transformers']))\n"
    return subprocess.run([sys.executable, "-c", hidden + example], cwd=folder, check=True, capture_output=True).stdout


@pytest.mark.parametrize("arch", BUILT_IN)
def test_every_head(arch, encoder, tmp_path):
    model = trained(tmp_path / "model", encoder, **{"model.arch": arch})
    assert assert_exports(model, tmp_path / "out") == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("family", ["roberta", "distilbert", "modernbert", "mpnet", "electra", "deberta-v2", "llama"])
@pytest.mark.parametrize("task", [None, "pair"])
@pytest.mark.slow
def test_every_family(family, task, tmp_path):
    changes = {"modernbert": {"local_attention": 4}, "deberta-v2": DEBERTA_V3}.get(family, {})
    encoder = (save_decoder if family == "llama" else save_encoder)(tmp_path / "encoder", family, **changes)
    model = trained(tmp_path / "model", encoder, task, **{"model.layers": "sum_last_four"})
    assert_exports(model, tmp_path / "out", PAIRS if task else TEXTS)


@pytest.mark.parametrize("task", SETTINGS)
def test_every_task(task, encoder, tmp_path):
    model, folder = trained(tmp_path / "model", encoder, task), tmp_path / "out"
    texts = PAIRS if task == "pair" else TEXTS
    assert ("token_type_ids" in assert_exports(model, folder, texts)) == (task == "pair")
    assert json.loads((folder / "labels.json").read_text())["threshold"] == model.threshold
    expected = model.predict(texts)
    assert msdf.load(folder).predict(texts) == (pytest.approx(expected, abs=0.01) if task == "regression" else expected)
    if task != "regression":
        example = [("A text.", "Its second text.")] if task == "pair" else ["A text to classify.", "Another."]
        assert re.findall(r"\w+", run_example(folder).decode()) == re.findall(r"\w+", str(model.predict(example)))


@pytest.mark.parametrize(("task", "how"), [(None, "chunks"), ("multi_label", "chunks"), (None, "start_and_end")])
def test_msdf_reads_long_texts_as_in_training(task, how, encoder, tmp_path):
    model = trained(tmp_path / "model", encoder, task, **{"train.long_texts": how, "model.arch": "cls"})
    msdf.export(model.folder, tmp_path / "out")
    assert msdf.load(tmp_path / "out").predict_proba(TEXTS) == pytest.approx(model.predict_proba(TEXTS), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "arch", "task"),
    [
        *((family, "cls", None) for family in ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "electra")),
        *(("bert", "cls", task) for task in ("regression", "multi_label", "pair")),
        ("roberta", "cls", "pair"),
        *(("bert", "msdf", task) for task in (None, "regression")),
    ],
)
def test_the_pipeline_gives_the_models_scores(family, arch, task, encoder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    settings = {"model.arch": arch, "model.mark_shared_tokens": task == "pair" and family != "bert"}
    model = trained(tmp_path / "model", encoder_of(family), task, **settings)
    remote = msdf.export(model.folder, tmp_path / "out", to="transformers")["remote_code"]
    assert remote == (arch != "cls" or settings["model.mark_shared_tokens"]) == any((tmp_path / "out").glob("*.py"))
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "out"), trust_remote_code=remote)
    texts = [(text, "rain") for text in TEXTS[1:5]] if task == "pair" else TEXTS
    given = [{"text": one, "text_pair": other} for one, other in texts] if task == "pair" else texts
    answers = pipeline(given, top_k=None, truncation=True, batch_size=3)
    found = [[{each["label"]: each["score"] for each in row}[label] for label in model.task.labels] for row in answers]
    assert np.array(found) == pytest.approx(model.predict_proba(texts), rel=1e-4, abs=1e-5)


def test_int8_is_measured_on_validation_and_predicts_without_torch(quick, tmp_path):
    summary = study(msdf.train, tmp_path / "study", *quick, "train.lr=2e-3")
    result = json.loads(command("export", tmp_path / "study", tmp_path / "out", "--int8", "--json").out)
    measured = result["change"]
    assert measured["rows"] == summary["data"]["splits"]["validation"]
    assert measured["before"] == pytest.approx(summary["best"]["validation"]["macro_f1"])
    assert measured["after"] == pytest.approx(measured["before"], abs=0.1)
    assert b"MatMulInteger" in (tmp_path / "out/model.onnx").read_bytes()
    assert f"{100 * summary['best']['test']['macro_f1']:.2f}" in (tmp_path / "out/README.md").read_text()
    assert str(tmp_path.parent) not in "".join(path.read_text("latin-1") for path in (tmp_path / "out").iterdir())

    file = write_rows(tmp_path / "new.csv", sample_rows(30, seed=9))
    program = "import sys; sys.modules['torch'] = None; import msdf.cli; msdf.cli.main()"
    printed = subprocess.check_output([sys.executable, "-c", program, "predict", tmp_path / "out", file], text=True)
    assert printed == command("predict", tmp_path / "out", file).out
    assert msdf.evaluate(tmp_path / "out", file)["rows"] == 30
    many = [text for text, _ in sample_rows(2000)]  # enough for a batch on each core
    ours, saved = (msdf.load(tmp_path / name).predict_proba(many) for name in ("out", "study"))
    assert np.abs(ours - saved).mean() < 0.02


def test_int8_survives_a_channel_that_is_far_larger_than_the_rest(encoder, tmp_path):
    folder, plain = shutil.copytree(encoder, tmp_path / "encoder"), transformers.AutoModel.from_pretrained(encoder)
    for layer in plain.encoder.layer:
        layer.intermediate.dense.bias.data[0], layer.output.dense.weight.data[:, 0] = 300, 0
    plain.save_pretrained(folder)
    model = trained(tmp_path / "model", str(folder))
    msdf.export(model.folder, tmp_path / "out", int8=True)
    assert np.abs(msdf.load(tmp_path / "out").predict_proba(TEXTS) - model.predict_proba(TEXTS)).mean() < 0.02


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_int8_weights_are_exact_for_the_mean_input(tmp_path):
    torch.manual_seed(0)
    layer, mean = torch.nn.Linear(64, 8), torch.tensor([[[0.0, 255.0] * 32]])  # which uint8 holds exactly
    with torch.no_grad():
        expected, weights = layer(mean).numpy(), layer.weight.clone()
        int8._round_weights(layer, mean[0, 0])
    assert (mean @ (layer.weight - weights).T).abs().max() > 0.5
    torch.onnx.export(layer, (mean,), tmp_path / "layer.onnx", dynamo=False, input_names=["x"])
    int8._quantize(tmp_path / "layer.onnx", outputs=2)
    assert b"MatMulInteger" in (tmp_path / "layer.onnx").read_bytes()
    found = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, {"x": mean.numpy()})[0]
    assert found == pytest.approx(expected, abs=1e-3)


OWN_HEAD = """
import torch, msdf

class Mean(msdf.Head):
    def __init__(self, width, classes, options):
        super().__init__(width, classes, options)
        self.linear = torch.nn.Linear(width, classes)

    def forward(self, tokens):
        return self.linear(tokens.padded.sum(1) / {})
"""


def test_a_head_that_a_trace_gets_wrong_leaves_nothing(encoder, tmp_path):
    for name, divisor in {"right": "tokens.mask.sum(1, keepdim=True)", "wrong": "int(tokens.mask[0].sum())"}.items():
        (tmp_path / f"{name}.py").write_text(OWN_HEAD.format(divisor))
        trained(tmp_path / name, encoder, **{"model.arch": f"{tmp_path / name}.py:Mean"})
    assert_exports(msdf.load(tmp_path / "right", trust_code=True), tmp_path / "good")
    with pytest.raises(msdf.UserError, match="differs from the model"):
        msdf.export(tmp_path / "wrong", tmp_path / "new/out", trust_code=True)
    assert not list((tmp_path / "new").glob("*"))


def test_what_cannot_be_done_is_refused(encoder, tmp_path, monkeypatch):
    folder = trained(tmp_path / "model", encoder, **{"model.arch": "cls"}).folder
    with pytest.raises(msdf.UserError, match="is not empty"):
        msdf.export(folder, tmp_path)
    assert "not measured" in msdf.export(folder, tmp_path / "out", int8=True)["change"]["sentence"]
    with pytest.raises(msdf.UserError, match="exported already"):
        msdf.export(tmp_path / "out", tmp_path / "again")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for attempt in (lambda: msdf.export(folder, tmp_path / "other"), lambda: msdf.load(tmp_path / "out")):
        with pytest.raises(msdf.UserError, match=r"msdf\[onnx\]"):
            attempt()
