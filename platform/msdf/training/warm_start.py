"""What a trial starts from: the linear probe that best fits the frozen encoder's vectors, or a saved model's head."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from msdf.models.classifier import Classifier
from msdf.models.probe import LinearProbe
from msdf.tasks.baseline import probe_row_limit
from msdf.tasks.task import Loss
from msdf.training.inputs import EarlierHead

PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)  # scikit-learn's 1/C; strongest first, as each fit starts from the last
_ITERATIONS = 50


def carry_head(model: Classifier, earlier: EarlierHead) -> None:
    """Takes every tensor that fits. Of those with a row for each output, it takes the rows of the labels it had."""
    with torch.device("meta"):
        wider = type(model.head)(model.encoder.width, model.classes + 1, model.options).state_dict()
    known = np.flatnonzero(earlier.outputs >= 0)
    for name, tensor in model.head.state_dict().items():
        if name not in earlier.weights:
            continue
        old = torch.tensor(earlier.weights[name], device=tensor.device)
        if wider[name].shape == tensor.shape == old.shape:
            tensor.copy_(old)
        elif wider[name].shape != tensor.shape and old.shape[1:] == tensor.shape[1:]:
            tensor[known] = old[earlier.outputs[known]]


def probe_rows(rows: np.ndarray, outputs: int) -> np.ndarray:
    """The training rows that the probe learns from. On large data it is a start, and more would gain little."""
    return np.sort(np.random.default_rng(0).permutation(rows)[: probe_row_limit(outputs)])


def fit_probe(
    train: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    outputs: int,
    loss: Loss,
    heartbeat: Callable[[], None],
) -> LinearProbe:
    """Each split is its mean vectors and its targets. The penalty with the lowest loss on validation is kept."""
    means, targets = train
    probe = LinearProbe(means.shape[1], outputs)
    probe.centre.copy_(means.mean(0))
    features, best, best_loss = probe.features(means), probe.state_dict(), np.inf
    for penalty in PENALTIES:
        _minimise(probe, features, targets, loss, penalty)
        heartbeat()
        with torch.no_grad():
            held_out = loss(probe(validation[0]), validation[1]).mean().item()
        if held_out >= best_loss:
            break
        best, best_loss = {name: value.clone() for name, value in probe.state_dict().items()}, held_out
    probe.load_state_dict(best)
    return probe


def _minimise(probe: LinearProbe, features: Tensor, targets: Tensor, loss: Loss, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(
        probe.parameters(), max_iter=_ITERATIONS, history_size=10, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = torch.nn.functional.linear(features, probe.weight, probe.bias)
        value = (loss(logits, targets).sum() + penalty / 2 * probe.weight.square().sum()) / len(features)
        value.backward()
        return value

    optimizer.step(objective)
