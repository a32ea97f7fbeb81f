"""One trial, which its caller steps: run until a step, give its state, take its state."""

import io
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from msdf.config.schema import Job
from msdf.models.adapters import merged
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner
from msdf.training.sampling import rung_rows


class Diverged(Exception):
    """Every worker of the trial sees this at the same step."""


@dataclass
class _Progress:
    """With the model and the optimizer, all of a trial's state."""

    step: int = 0
    loss_sum: float = 0.0  # since the last evaluation
    loss_steps: int = 0
    evaluations_since_best: int = 0
    top_merit: float | None = None  # that of `best`, unless a later evaluation has come within the margin
    best: dict[str, Any] = field(default_factory=dict)  # validation, best_epoch, inference_ms
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    best_probabilities: torch.Tensor | None = None


def paused_state(step: int, best: dict[str, Any], weights: dict[str, np.ndarray], predicted: np.ndarray) -> bytes:
    """A checkpoint at the end of a complete trial, from which one with a further restart goes on."""
    model = {name: torch.from_numpy(array) for name, array in weights.items()}
    progress = _Progress(step, best=best, best_weights=model, best_probabilities=torch.from_numpy(predicted))
    torch.save({"model": model, "optimizer": {"state": {}}, "progress": vars(progress)}, buffer := io.BytesIO())
    return buffer.getvalue()


class TrialRun:
    """Where it is stopped, and on which worker it goes on, changes none of its numbers on a CPU."""

    def __init__(
        self, job: Job, inputs: Inputs, context: DistributedContext, after_batch: Callable[[], None] = lambda: None
    ) -> None:
        self.config, self.metric, self.inputs, self.device = job.train, job.metric, inputs, context.device
        self.learner = Learner(job, inputs, context, after_batch)
        self.steps = self.learner.steps
        evaluations = self.steps // self.learner.steps_per_epoch * self.config.evals_per_epoch
        self.evaluation_steps = {math.ceil(self.steps * (n + 1) / evaluations) for n in range(evaluations)}
        self._progress = _Progress()
        self._batches = self.learner.batches()
        self._evaluated: dict[int, np.ndarray] = {}  # the last evaluation's predictions, by its step

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def done(self) -> bool:
        return self.step == self.steps or self._progress.evaluations_since_best == self.config.patience

    def rung_steps(self, percents: Sequence[int]) -> dict[int, int]:
        """By step, the percents at which a scheduler may stop it. An evaluation within one percent serves as a rung."""

        def step_at(percent: int) -> int:
            exact = math.ceil(self.steps * percent / 100)
            return next(
                (step for step in sorted(self.evaluation_steps) if 100 * abs(step - exact) <= self.steps), exact
            )

        return {step: percent for percent in percents if (step := step_at(percent)) < self.steps}

    def predict_frozen(self, with_test: bool) -> dict[str, np.ndarray]:
        return self.learner.predict_frozen(with_test)

    def warm_start(self) -> None:
        """`run_until` does this itself. A caller can do it first, to keep it out of the time of the steps."""
        if self.step == 0:
            self.learner.warm_start()

    def run_until(self, step: int) -> list[dict[str, Any]]:
        """Train up to that step, or until done. Returns the evaluations on the way."""
        evaluations, losses = [], []
        self.warm_start()
        while self.step < step and not self.done:
            if self.step in self.learner.cycle_ends:
                self._restart()
            losses.append(self.learner.update(next(self._batches), self.step))
            self._progress.step += 1
            if self.step in self.evaluation_steps or self.step == step:
                self._add_losses(losses)
            if self.step in self.evaluation_steps:
                evaluations.append(self._evaluate())
        return evaluations

    def position(self) -> dict[str, Any]:
        """The step, the epoch, and the mean training loss since the last evaluation."""
        progress, epoch = self._progress, self.step / self.learner.steps_per_epoch
        return {"step": self.step, "epoch": epoch, "train_loss": progress.loss_sum / max(progress.loss_steps, 1)}

    def score_sample(self) -> dict[str, float]:
        """Scores on a fixed sample of the validation split, which is quicker than an evaluation."""
        labels = self.inputs.labels["validation"]
        rows, whole = rung_rows(self.inputs.task.strata(labels)), self._evaluated.get(self.step)
        predicted = self.learner.predict("validation", rows)[0] if whole is None else whole[rows]
        self._require_finite(float(predicted.sum()), "a validation prediction")
        task, targets = self.inputs.task, labels[rows]
        return task.score(targets, task.decided(targets, {"validation": predicted})["validation"])

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self.learner, name).state_dict() for name in ("model", "optimizer", "scaler")}
        return parts | {"progress": dict(vars(self._progress))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.model.load_state_dict(state["model"])
        self._load_moments(state["optimizer"]["state"])
        if state.get("scaler"):  # only from a run in fp16
            self.learner.scaler.load_state_dict(state["scaler"])
        self._progress, self._evaluated = _Progress(**state["progress"]), {}
        self._batches = self.learner.batches(self.step)

    def best(self) -> dict[str, Any]:
        """The best evaluation's scores and epoch, and the model's cost."""
        model = self.learner.model
        embeddings = f"encoder.{model.encoder.embedding_key}"
        parameters = sum(
            value.numel() for name, value in model.named_parameters() if name != embeddings and ".lora_" not in name
        )
        return self._progress.best | {"parameters": parameters}

    def best_weights(self) -> dict[str, np.ndarray]:
        return merged(self._progress.best_weights)

    def best_predictions(self, with_test: bool) -> dict[str, np.ndarray]:
        """By split. Predicting test puts the best weights back in the model, so it is for a trial that is done."""
        assert self._progress.best_probabilities is not None
        predictions = {"validation": self._progress.best_probabilities.numpy()}
        if with_test:
            self.learner.model.load_state_dict(self._progress.best_weights)
            predictions["test"] = self.learner.predict("test")[0]
        return predictions

    def _load_moments(self, moments: dict[int, Any]) -> None:
        optimizer = self.learner.optimizer  # keeps its own options: the state's may name another device's kernels
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def _restart(self) -> None:
        """Keeps only what a complete trial leaves in its study, so that `paused_state` can stand for it."""
        self.learner.model.load_state_dict(self._progress.best_weights)
        self._load_moments({})
        self._progress.top_merit, self._progress.evaluations_since_best = None, 0

    def _add_losses(self, losses: list[torch.Tensor]) -> None:
        """Several steps' at once, as reading a loss makes the host wait for the device."""
        for loss in torch.stack(losses).tolist():
            self._progress.loss_sum += loss
        self._progress.loss_steps += len(losses)
        losses.clear()
        self._require_finite(self._progress.loss_sum, "the training loss")

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise Diverged(f"{what} became {value} by step {self.step}; try lower learning rates")

    def _evaluate(self) -> dict[str, Any]:
        # On a CPU, this thread's own time: by the wall clock, a trial with busy neighbours would look slow.
        clock = time.thread_time if self.device.type == "cpu" else time.perf_counter
        progress, started = self._progress, clock()
        predicted, signals = self.learner.calibrate()
        self._require_finite(float(predicted.sum()), "a validation prediction")
        milliseconds = 1000 * (clock() - started) / len(predicted)
        scores, position = self.inputs.task.score(self.inputs.labels["validation"], predicted), self.position()
        self._evaluated, progress.loss_sum, progress.loss_steps = {self.step: predicted}, 0.0, 0
        progress.evaluations_since_best += 1
        # The quickest pass is the one least disturbed by other work on the machine.
        cost = {"inference_ms": min(milliseconds, progress.best.get("inference_ms", math.inf))}
        if progress.top_merit is None:  # after a restart, or in a checkpoint of 0.1.0
            progress.top_merit = self._merit(progress.best["validation"]) if progress.best else -math.inf
        lead = progress.top_merit - self._merit(scores)
        margin = self.inputs.task.noise_margin(self.metric, len(predicted), self.config.epoch_margin or 0)
        if lead < 0 or not progress.best:
            progress.evaluations_since_best, progress.top_merit = 0, self._merit(scores)
        if lead < margin or not progress.best:
            progress.best = {"validation": scores, "best_epoch": position["epoch"]}
            progress.best_probabilities = torch.from_numpy(predicted)
            progress.best_weights = {name: value.clone() for name, value in self.learner.model.state_dict().items()}
        progress.best = progress.best | cost
        return position | {"validation": scores, "signals": signals}

    def _merit(self, scores: dict[str, float]) -> float:
        return self.inputs.task.merit(self.metric, scores[self.metric])
