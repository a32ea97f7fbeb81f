"""A model as an ONNX graph, in float32 or with its large products in int8."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from msdf.errors import UserError, first_line
from msdf.models.classifier import Classifier
from msdf.models.padded import PaddedClassifier
from msdf.models.token_arrays import tokenize
from msdf.serving.exported import import_extra
from msdf.serving.predictor import Predictor
from msdf.tasks.task import Task

_MOST_BYTES = 2**31 - 2**24  # of one protobuf message, less room for the graph itself
_OPSET = 17
_OUTLYING = 10  # times the median channel


class _Graph(nn.Module):
    """A regression's logit is in the user's units, as Transformers has it."""

    def __init__(self, model: PaddedClassifier, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(*inputs)
        predictions = self.task.predictions(logits)
        return predictions, predictions.clone() if self.task.problem_type == "regression" else logits


@torch.no_grad()
def _smooth(model: Classifier, batch: tuple[np.ndarray, np.ndarray]) -> None:
    """Moves half the size of an input's outlying channels into the weights, which changes no result (SmoothQuant).

    In int8 all of an input's channels share one scale. A few of bert-base's are over 100 times the rest, on any text.
    """
    peaks: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in (module for module in model.encoder.modules() if isinstance(module, nn.Linear)):
            hook = layer.register_forward_pre_hook(
                lambda own, x: peaks.update({own: x[0].abs().flatten(0, -2).amax(0)})
            )
            hooks.enter_context(hook)
        model.mean_vectors(*batch)
    for own, peak in peaks.items():
        if peak.median() > 0 and peak.max() > _OUTLYING * peak.median():
            scale = (peak / peak.median()).clamp(min=1).sqrt()
            own.get_parameter("weight").mul_(scale)
            own.register_forward_pre_hook(lambda _, x, inverse=1 / scale: (x[0] * inverse,))


def trace(module: nn.Module, outputs: list[str], file: Path | BinaryIO, segments: bool = False) -> None:
    # Of unequal lengths, or Transformers would leave the mask out of the trace.
    mask = (torch.arange(3) < torch.tensor([[3], [2]])).long()
    inputs = {"input_ids": mask * 2, "attention_mask": mask} | ({"token_type_ids": mask * 0} if segments else {})
    axes = {name: {0: "texts", 1: "tokens"} for name in inputs} | {name: {0: "texts"} for name in outputs}
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    # The tracing exporter keeps a GRU as one operator.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module, tuple(inputs.values()), file, dynamo=False, opset_version=_OPSET, **names)  # type: ignore[arg-type]


def write_graph(model: Predictor, path: Path, smooth_on: Sequence[str] = ()) -> None:
    """A graph that is to be quantized needs a few texts to `smooth_on`."""
    onnx, plain = import_extra("onnx"), model.build(packed=False)
    if smooth_on:
        tokens = tokenize(model.tokenizer, smooth_on, model.max_length, model.paired)
        _smooth(plain, tokens.take(np.arange(len(tokens)), model.max_length))
    graph = _Graph(PaddedClassifier(plain), model.task).eval()
    if (size := 4 * sum(weight.numel() for weight in graph.parameters())) > _MOST_BYTES:
        raise UserError(f"The model has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2.1.")
    outputs = ["value" if model.task.problem_type == "regression" else "probabilities", "logits"]
    try:
        trace(graph, outputs, path, model.segments)
    except OSError:
        raise
    except Exception as error:  # a user's head, or an encoder's own code, may use anything
        raise UserError(f"This model cannot be exported: {type(error).__name__}: {first_line(error)}") from error
    onnx.checker.check_model(path)


def quantize(path: Path, outputs: int) -> None:
    """Weights get 7 bits, as 8 overflow on CPUs without VNNI. The layers that give the logits stay in float32."""
    onnx, quantization = import_extra("onnx"), import_extra("onnxruntime.quantization")
    graph = onnx.load(path)
    shapes = {weight.name: list(weight.dims) for weight in graph.graph.initializer}
    products = (node for node in graph.graph.node if node.op_type in ("MatMul", "Gemm"))
    last = [node.name for node in products if outputs in shapes.get(node.input[1], ())]
    logging.disable(logging.WARNING)  # its advice to preprocess, which goes to the root logger
    try:
        quantization.quantize_dynamic(
            graph,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[*last, *(f"{name}_MatMul" for name in last)],
            per_channel=True,
            reduce_range=True,
        )
    finally:
        logging.disable(logging.NOTSET)
