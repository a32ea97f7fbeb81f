"""Class probabilities for many texts."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from msdf.models.classifier import Classifier
from msdf.models.layout import upload
from msdf.models.token_arrays import TokenArrays


def _batch_tokens(model: Classifier) -> int:
    """A CPU is fastest while a layer's activations fit its cache; a GPU wants far more."""
    return max(2**20 // model.encoder.width, 2048) if model.device.type == "cpu" else 16384


def _batches(lengths: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        count = max(budget // lengths[order[start]], 1)
        yield order[start : start + count]
        start += count


def probabilities(
    model: Classifier,
    tokens: TokenArrays,
    max_length: int,
    rows: np.ndarray | None = None,
    batch_tokens: int | None = None,
    after_batch: Callable[[], None] = lambda: None,
) -> tuple[np.ndarray, dict[str, float]]:
    """[rows, classes] in the rows' order, and the head's signals over them."""
    rows = np.arange(len(tokens)) if rows is None else rows
    budget = batch_tokens or _batch_tokens(model)
    model.eval()
    with torch.no_grad():
        result = torch.empty(len(rows), model.classes, device=model.device)
        for batch in _batches(tokens.lengths_of(rows, max_length), budget):
            result[upload(batch, model.device)] = model(*tokens.take(rows[batch], max_length)).softmax(1)
            after_batch()
    return result.cpu().numpy(), model.head.signals()
