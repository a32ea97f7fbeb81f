"""The files that Transformers' text-classification pipeline loads."""

import copy
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from msdf.files import write_json, write_text
from msdf.marks import PAIR_MARK
from msdf.models.encoder import Encoder
from msdf.serving.predictor import Predictor

_MODULE = "modeling_onnx_classifier"
# By family: the two linear layers of its own classifier, and the activation between them.
_CLASSIFIERS = {
    "bert": ("bert.pooler.dense", "classifier", torch.tanh),
    "distilbert": ("pre_classifier", "classifier", torch.relu),
    "electra": ("classifier.dense", "classifier.out_proj", torch.nn.functional.gelu),
    **dict.fromkeys(("roberta", "xlm-roberta", "mpnet"), ("classifier.dense", "classifier.out_proj", torch.tanh)),
}
_NEARLY_LINEAR = 2.0**-13  # tanh is within 1e-5 of linear up to this times a logit of 40


def is_native(model: Predictor) -> bool:
    """Whether one of Transformers' own classes can hold it."""
    inner = model.model
    return (
        model.card.job["model"]["arch"] == "cls"
        and inner.probe is None
        and isinstance(inner.encoder, Encoder)
        and inner.encoder.reads_one_layer
        and not (inner.encoder.shared_tokens and inner.encoder.shared_tokens.marks.any())
        and inner.encoder.model.config.model_type in _CLASSIFIERS
        and 2 * inner.classes <= inner.encoder.width
    )


def _described(model: Predictor) -> dict[str, Any]:
    labels = model.task.labels
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": model.task.problem_type,
    }


@torch.no_grad()
def write_native(model: Predictor, folder: Path) -> None:
    """Our head is one linear layer, and theirs are two around an activation f. But f(z) - f(-z) gives z back."""
    inner: Any = model.model
    config = copy.deepcopy(inner.encoder.model.config)
    config._attn_implementation = None
    config.update(_described(model))
    with torch.random.fork_rng([]):
        theirs = transformers.AutoModelForSequenceClassification.from_config(config)
    theirs.base_model.load_state_dict(inner.encoder.model.state_dict(), strict=False)
    *names, activation = _CLASSIFIERS[config.model_type]
    first, second = map(theirs.get_submodule, names)
    ours, count = inner.head.classify[1], inner.classes
    shrink = _NEARLY_LINEAR if activation is torch.tanh else 1.0
    for tensor in (*first.parameters(), *second.parameters()):
        tensor.zero_()
    first.weight[: 2 * count] = shrink * torch.cat([ours.weight, -ours.weight])
    first.bias[: 2 * count] = shrink * torch.cat([ours.bias, -ours.bias])
    ends = inner.calibrated(torch.tensor([[0.0], [1.0]]))
    if model.task.problem_type == "regression":
        ends = model.task.predictions(ends)
    gain = (ends[1] - ends[0]) / (2 * shrink if activation is torch.tanh else 1)
    second.weight[:, : 2 * count] = gain * torch.cat([torch.eye(count), -torch.eye(count)], 1)
    second.bias += ends[0]
    transformers.logging.disable_progress_bar()
    theirs.save_pretrained(folder)


def write_remote(model: Predictor, folder: Path) -> None:
    """For a folder that has the graph."""
    classes = {"AutoConfig": "OnnxClassifierConfig", "AutoModelForSequenceClassification": "OnnxClassifier"}
    auto_map = {kind: f"{_MODULE}.{name}" for kind, name in classes.items()}
    write_json(folder / "config.json", {"model_type": "onnx_classifier", "auto_map": auto_map} | _described(model))
    write_text(folder / f"{_MODULE}.py", resources.files(__package__).joinpath("remote_code.py").read_text("utf-8"))


def write_tokenizer_config(model: Predictor, folder: Path, pad_token: str) -> None:
    names = ["input_ids", "attention_mask", *["token_type_ids"] * model.segments]
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.max_length,
        "pad_token": pad_token,
    }
    write_json(folder / "tokenizer_config.json", settings | {"model_input_names": names, "split_special_tokens": True})


@torch.no_grad()
def predict_native(model: Predictor, folder: Path, texts: list[str]) -> np.ndarray:
    """Through the written files, in one padded batch."""
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    sides = map(list, zip(*(text.split(PAIR_MARK) for text in texts), strict=True))
    logits = theirs(**tokenizer(*sides, padding=True, return_tensors="pt")).logits
    return (logits if model.task.problem_type == "regression" else model.task.predictions(logits)).numpy()
