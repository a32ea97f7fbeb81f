"""A cross-validated trial: one `TrialRun` for each fold, stepped as if they were one."""

import gc
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch

from msdf.config.schema import Job
from msdf.training.distributed import DistributedContext, keeping_random_state
from msdf.training.finishing import Weights, mean_of
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner
from msdf.training.sampling import rung_rows, training_rows
from msdf.training.trial import TrialRun


def make_run(
    job: Job, inputs: Inputs, context: DistributedContext, after_batch: Callable[[], None] = lambda: None
) -> "TrialRun | FoldedRun":
    return (TrialRun if inputs.folds is None else FoldedRun)(job, inputs, context, after_batch)


def train_alone(
    job: Job, inputs: Inputs, device: torch.device, after_batch: Callable[[], None] = lambda: None
) -> Weights:
    """A whole trial in this process."""
    with keeping_random_state(device):
        run = make_run(job, inputs, DistributedContext(device), after_batch)
        run.run_until(run.steps)
        return run.best_weights()


class FoldedRun:
    """It is evaluated at the end of each fold, on all the rows that have been held out so far."""

    def __init__(self, job: Job, inputs: Inputs, context: DistributedContext, after_batch: Callable[[], None]) -> None:
        assert inputs.folds is not None
        self.job, self.metric, self.inputs, self.folds = job, job.metric, inputs, inputs.folds
        self._where, train = (context, after_batch), job.train
        labels = (inputs.labels["train"][self.folds != fold] for fold in range(self.folds.max() + 1))
        batches = [math.ceil(len(training_rows(inputs.task, each, train)) / train.batch_size) for each in labels]
        self._starts: list[int] = np.cumsum([0, *(count * train.cycle_ends[-1] for count in batches)]).tolist()
        self.steps, self.evaluation_steps = self._starts[-1], set(self._starts[1:])
        self._predicted: list[np.ndarray] = []  # for each finished fold's rows
        self._bests: list[dict[str, Any]] = []
        self._mean: Weights = {}
        self._run: TrialRun | None = None  # of the fold under way
        self._last: Weights = {}

    @property
    def step(self) -> int:
        return self._starts[len(self._bests)] + (self._run.step if self._run else 0)

    @property
    def done(self) -> bool:
        return self.step == self.steps

    def rung_steps(self, percents: Sequence[int]) -> dict[int, int]:
        """If it may be stopped at all, then after each fold."""
        count = len(self.evaluation_steps)
        return {self._starts[fold]: round(100 * fold / count) for fold in range(1, count) if percents}

    def predict_frozen(self, with_test: bool) -> dict[str, np.ndarray]:
        """Test is predicted by the first fold's probe."""
        parts = [
            Learner(self.job, self.inputs.of_fold(fold), *self._where).predict_frozen(with_test and not fold)
            for fold in range(len(self.evaluation_steps))
        ]
        return parts[0] | {"validation": self._in_order([part["validation"] for part in parts])}

    def warm_start(self) -> None:
        """Each fold does its own."""

    def run_until(self, step: int) -> list[dict[str, Any]]:
        evaluations = []
        while self.step < step and not self.done:
            run, fold = self._present_run(), len(self._bests)
            own = run.run_until(step - self._starts[fold])
            if run.done:
                self._end_fold(run)
                place = {"step": self.step, "epoch": (fold + 1) * self.job.train.cycle_ends[-1]}
                evaluations.append(own[-1] | place | {"validation": self.score_sample()})
            del run
        return evaluations

    def position(self) -> dict[str, Any]:
        own = self._present_run().position()
        return own | {"step": self.step, "epoch": own["epoch"] + len(self._bests) * self.job.train.cycle_ends[-1]}

    def score_sample(self) -> dict[str, float]:
        labels = self.inputs.labels["train"][self.folds < len(self._bests)]
        return self.inputs.task.score(labels, self._in_order(self._predicted))

    def state_dict(self) -> dict[str, Any]:
        return {
            "predicted": [torch.from_numpy(each) for each in self._predicted],
            "bests": self._bests,
            "mean": {name: torch.from_numpy(array) for name, array in self._mean.items()},
            "run": self._run and self._run.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._predicted, self._bests, self._run = [each.numpy() for each in state["predicted"]], state["bests"], None
        self._mean = {name: tensor.numpy() for name, tensor in state["mean"].items()}
        if state["run"]:
            self._present_run().load_state_dict(state["run"])

    def best(self) -> dict[str, Any]:
        return self._bests[0] | {
            "validation": self.score_sample(),
            "best_epoch": fmean(best["best_epoch"] for best in self._bests),
            "inference_ms": min(best["inference_ms"] for best in self._bests),
        }

    def best_weights(self) -> Weights:
        return self._model

    def best_predictions(self, with_test: bool) -> dict[str, np.ndarray]:
        test = {"test": self._holding(self._model).predict("test")[0]} if with_test else {}
        return {"validation": self._in_order(self._predicted)} | test

    @cached_property
    def _model(self) -> Weights:
        """The mean of the folds' models, unless that fits the rows worse than the last fold's does alone."""
        task, labels = self.inputs.task, self.inputs.labels["train"]
        rows = rung_rows(task.strata(labels))
        mean, last = (self._holding(weights).predict("train", rows)[0] for weights in (self._mean, self._last))
        if not np.isfinite(mean).all():
            return self._last
        merits = [task.merit(self.metric, task.score(labels[rows], each)[self.metric]) for each in (mean, last)]
        return self._mean if merits[0] >= merits[1] - task.noise_margin(self.metric, len(rows)) else self._last

    def _holding(self, weights: Weights) -> Learner:
        return Learner.holding(weights, self.job, self.inputs, *self._where)

    def _present_run(self) -> TrialRun:
        if self._run is None:
            gc.collect()  # the last fold's tensors sit in reference cycles
            self._run = TrialRun(self.job, self.inputs.of_fold(len(self._bests)), *self._where)
        return self._run

    def _end_fold(self, run: TrialRun) -> None:
        self._last, self._run = run.best_weights(), None
        self._mean = mean_of([self._mean, self._last], len(self._bests)) if self._bests else self._last
        self._predicted.append(run.best_predictions(with_test=False)["validation"])
        self._bests.append(run.best())

    def _in_order(self, by_fold: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(by_fold)[np.argsort(np.argsort(self.folds[self.folds < len(by_fold)], kind="stable"))]
