"""A model as an ONNX graph."""

import warnings
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor, nn

from msdf.errors import UserError, first_line
from msdf.models.classifier import Classifier
from msdf.models.padded import PaddedClassifier
from msdf.serving.exported import import_extra
from msdf.serving.predictor import Predictor
from msdf.tasks.task import Task

_MOST_BYTES = 2**31 - 2**24  # of one protobuf message, less room for the graph itself
_OPSET = 17


class _Graph(nn.Module):
    """A regression's logit is in the user's units, as Transformers has it."""

    def __init__(self, model: PaddedClassifier, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(*inputs)
        predictions = self.task.predictions(logits)
        return predictions, predictions.clone() if self.task.problem_type == "regression" else logits


def trace(module: nn.Module, outputs: list[str], file: Path | BinaryIO, segments: bool = False) -> None:
    # Of unequal lengths, or Transformers would leave the mask out of the trace.
    mask = (torch.arange(3) < torch.tensor([[3], [2]])).long()
    inputs = {"input_ids": mask * 2, "attention_mask": mask} | ({"token_type_ids": mask * 0} if segments else {})
    axes = {name: {0: "texts", 1: "tokens"} for name in inputs} | {name: {0: "texts"} for name in outputs}
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    # The tracing exporter keeps a GRU as one operator.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module, tuple(inputs.values()), file, dynamo=False, opset_version=_OPSET, **names)  # type: ignore[arg-type]


def write_graph(model: Predictor, plain: Classifier, path: Path) -> None:
    """Uses up `plain`, the model's network without packing."""
    onnx, graph = import_extra("onnx"), _Graph(PaddedClassifier(plain), model.task).eval()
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
