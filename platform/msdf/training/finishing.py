"""One model from what a search has paid for: the mean of trials' weights, and a refit with the validation rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from msdf.config.schema import Job
from msdf.models.adapters import merged
from msdf.tasks.task import Scores
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner

Weights = dict[str, np.ndarray]
_CALIBRATED = {"temperature", "threshold"}


def mean_of(models: Iterable[Mapping[str, np.ndarray]], counted: int = 1) -> Weights:
    """The first model stands for `counted`. Whole numbers, such as a count in a user's head, stay that one's."""
    mean: Weights = {}
    for count, weights in enumerate(models, counted):
        for name, array in weights.items():
            if count == counted:
                mean[name] = array.copy()
            elif array.dtype.kind == "f":
                mean[name] += (array - mean[name]) / count
    return mean


def _with_validation_rows(inputs: Inputs) -> Inputs:
    tokens = inputs.tokens["train"].followed_by(inputs.tokens["validation"])
    labels = np.concatenate([inputs.labels["train"], inputs.labels["validation"]])
    return replace(inputs, tokens={"train": tokens}, labels={"train": labels})


class Finisher:
    """`job` is the winner's."""

    def __init__(self, job: Job, inputs: Inputs, device: torch.device, heartbeat: Callable[[], None]) -> None:
        self.job, self.inputs, self.context, self.heartbeat = job, inputs, DistributedContext(device), heartbeat

    def calibrated(self, weights: Weights) -> tuple[Weights, Scores | None]:
        """With their scores on validation, unless they predict NaN."""
        learner = Learner.holding(weights, self.job, self.inputs, self.context, self.heartbeat)
        predicted, labels = learner.calibrate()[0], self.inputs.labels["validation"]
        scores = self.inputs.task.score(labels, predicted) if np.isfinite(predicted).all() else None
        return merged(learner.model.state_dict()), scores

    def refitted(self, weights: Weights, epochs: float) -> Weights:
        """The mean of `weights` and of a new run from their start, on the training and validation rows.

        No unseen rows are left for the probe's penalty, the temperature or a threshold, so they stay as they were.
        """
        start = Learner(self.job, self.inputs, self.context, self.heartbeat)
        start.warm_start()
        learner = Learner(self.job, _with_validation_rows(self.inputs), self.context, self.heartbeat)
        learner.model.load_state_dict(start.model.state_dict())
        del start
        for step, batch in zip(range(round(epochs * learner.steps_per_epoch)), learner.batches(), strict=False):
            learner.update(batch, step)
        calibration = {key: weights[key] for key in weights.keys() & _CALIBRATED}
        return mean_of([weights, merged(learner.model.state_dict()) | calibration])
