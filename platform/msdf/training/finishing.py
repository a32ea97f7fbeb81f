"""One model from what a search has paid for: the mean of trials' weights, and a refit with the validation rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from msdf.config.schema import Job
from msdf.models.adapters import merged
from msdf.models.token_arrays import TokenArrays
from msdf.tasks.task import Scores
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner
from msdf.training.sampling import epoch_order

Weights = dict[str, np.ndarray]
_CALIBRATED = {"temperature", "threshold"}


def mean_of(models: Iterable[Mapping[str, np.ndarray]]) -> Weights:
    """Whole numbers, such as a count in a user's head, stay the first model's."""
    mean: Weights = {}
    for count, weights in enumerate(models, 1):
        for name, array in weights.items():
            if count == 1:
                mean[name] = array.copy()
            elif array.dtype.kind == "f":
                mean[name] += (array - mean[name]) / count
    return mean


def _with_validation_rows(inputs: Inputs) -> Inputs:
    train, more = inputs.tokens["train"], inputs.tokens["validation"]
    tokens = TokenArrays(np.append(train.ids, more.ids), np.append(train.offsets, train.offsets[-1] + more.offsets[1:]))
    if train.firsts is not None and more.firsts is not None:
        tokens = replace(tokens, firsts=np.append(train.firsts, more.firsts))
    labels = np.concatenate([inputs.labels["train"], inputs.labels["validation"]])
    return replace(inputs, tokens={"train": tokens}, labels={"train": labels})


class Finisher:
    """`job` is the winner's."""

    def __init__(self, job: Job, inputs: Inputs, device: torch.device, heartbeat: Callable[[], None]) -> None:
        self.job, self.inputs, self.context, self.heartbeat = job, inputs, DistributedContext(device), heartbeat

    def calibrated(self, weights: Weights) -> tuple[Weights, Scores | None]:
        """With their scores on validation, unless they predict NaN."""
        plain = self.job.model_copy(update={"train": self.job.train.model_copy(update={"lora_rank": 0})})
        learner = Learner(plain, self.inputs, self.context, self.heartbeat)
        learner.model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        predicted, labels = learner.calibrate()[0], self.inputs.labels["validation"]
        return merged(learner.model.state_dict()), self.inputs.task.score(labels, predicted) if np.isfinite(
            predicted
        ).all() else None

    def refitted(self, weights: Weights, epochs: float) -> Weights:
        """The mean of `weights` and of a new run from their start, on the training and validation rows.

        No unseen rows are left for the probe's penalty, the temperature or a threshold, so they stay as they were.
        """
        start = Learner(self.job, self.inputs, self.context, self.heartbeat)
        start.warm_start()
        learner = Learner(self.job, inputs := _with_validation_rows(self.inputs), self.context, self.heartbeat)
        learner.model.load_state_dict(start.model.state_dict())
        del start
        size = learner.config.batch_size
        for step in range(round(epochs * learner.steps_per_epoch)):
            epoch, place = divmod(step, learner.steps_per_epoch)
            if not place:
                order = epoch_order(inputs.task, learner.rows, inputs.labels["train"], learner.config, epoch)
            learner.update(order[place * size : (place + 1) * size], step)
        return mean_of(
            [weights, merged(learner.model.state_dict()) | {key: weights[key] for key in weights.keys() & _CALIBRATED}]
        )
