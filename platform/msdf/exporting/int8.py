"""A model's graph with its large products in int8."""

import logging
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from msdf.exporting.graph import write_graph
from msdf.models.classifier import Classifier
from msdf.models.token_arrays import tokenize
from msdf.serving.exported import import_extra
from msdf.serving.predictor import Predictor

_OUTLYING = 10  # times the median channel
_LEVELS = 64  # on each side of zero, in ONNX Runtime's reduced range


@torch.no_grad()
def write_int8(model: Predictor, path: Path, texts: list[str]) -> None:
    """Any few `texts` will do: a layer's inputs owe their size and their mean mostly to the encoder."""
    plain = model.build(packed=False)
    for layer, (peak, mean) in _input_statistics(model, plain, texts).items():
        _round_weights(layer, mean / _smooth(layer, peak))
    write_graph(model, plain, path)
    _quantize(path, model.task.outputs)


def _input_statistics(model: Predictor, plain: Classifier, texts: list[str]) -> dict[nn.Linear, tuple[Tensor, Tensor]]:
    """For each of the encoder's linear layers, its input channels' largest sizes and their means."""
    seen: dict[nn.Linear, list[Tensor]] = defaultdict(list)

    def record(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)
        seen[layer].append(torch.stack([rows.abs().amax(0), rows.mean(0)]))

    tokens = tokenize(model.tokenizer, texts, model.max_length, model.paired)
    with ExitStack() as hooks:
        for layer in (module for module in plain.encoder.modules() if isinstance(module, nn.Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(record))
        for row in range(len(tokens)):  # one at a time, so that no padding counts
            plain.mean_vectors(*tokens.take(np.array([row]), model.max_length))
    stacked = {layer: torch.stack(each, 1) for layer, each in seen.items()}
    return {layer: (peaks.amax(0), means.mean(0)) for layer, (peaks, means) in stacked.items()}


def _smooth(layer: nn.Linear, peak: Tensor) -> Tensor | float:
    """Moves half the size of outlying input channels into the weights (SmoothQuant). Returns the inputs' divisor.

    In int8 all of an input's channels share one scale. A few of bert-base's are over 100 times the rest, on any text.
    """
    if not 0 < _OUTLYING * peak.median() < peak.max():
        return 1.0
    scale = (peak / peak.median()).clamp(min=1).sqrt()
    layer.weight.mul_(scale)
    layer.register_forward_pre_hook(lambda _, x, inverse=1 / scale: (x[0] * inverse,))
    return scale


def _round_weights(layer: nn.Linear, mean_input: Tensor) -> None:
    """Rounds them as ONNX Runtime would, so that the bias can make up for the mean error (Nagel et al.)."""
    step = layer.weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / _LEVELS
    rounded = (layer.weight / step).round() * step
    if layer.bias is not None:
        layer.bias.add_((layer.weight - rounded) @ mean_input)
    layer.weight.copy_(rounded)


def _quantize(path: Path, outputs: int) -> None:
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
