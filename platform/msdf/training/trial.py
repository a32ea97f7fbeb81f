"""One trial from its first step to its best weights."""

import io
import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from msdf.protocol import Message, Order
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner
from msdf.training.sampling import epoch_order, probe_rows

_STEPS_BETWEEN_CHECKS = 10  # reading the loss makes the host wait for the device


class Diverged(Exception):
    """Every worker of the trial sees this at the same step."""


class Reporter(Protocol):
    def tell(self, message: Message, parcel: Any = None) -> bool:
        """Report, and learn whether the trial goes on."""

    def heartbeat(self, share_done: float) -> None: ...


@dataclass
class _Progress:
    """With the model and the optimizer, all that a checkpoint holds."""

    step: int = 0
    loss_sum: float = 0.0  # since the last point of the curve
    loss_steps: int = 0
    evaluations_since_best: int = 0
    best: dict[str, Any] = field(default_factory=dict)  # validation, best_epoch, inference_ms
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    best_probabilities: torch.Tensor | None = None


class TrialRun:
    def __init__(self, order: Order, inputs: Inputs, team: DistributedContext, reporter: Reporter) -> None:
        self.order, self.inputs, self.team, self.reporter = order, inputs, team, reporter
        self.config, self.metric = order.job.train, order.job.search.metric
        self.progress = _Progress()
        self.learner = learner = Learner(order.job, inputs, team, self._heartbeat)
        evaluations = learner.steps // learner.steps_per_epoch * self.config.evals_per_epoch
        self.evaluation_steps = {math.ceil(learner.steps * (n + 1) / evaluations) for n in range(evaluations)}
        self.probe_steps = {math.ceil(learner.steps * percent / 100): percent for percent in order.probes}
        self.probe_steps.pop(learner.steps, None)
        self.probe_rows = probe_rows(inputs.task.strata(inputs.labels["validation"]))
        self.checkpointed = time.monotonic()
        if order.checkpoint:
            self._restore(order.checkpoint)

    def run(self) -> None:
        if self._tell({"kind": "started", "step": self.progress.step}) and self._train():
            self._hand_over()

    def _train(self) -> bool:
        """False if the trial was stopped from outside."""
        learner, progress, size = self.learner, self.progress, self.config.batch_size
        losses, order = [], None
        while progress.step < learner.steps and progress.evaluations_since_best < (self.config.patience or math.inf):
            epoch, place = divmod(progress.step, learner.steps_per_epoch)
            if order is None or place == 0:
                order = epoch_order(self.inputs.task, learner.rows, self.inputs.labels["train"], self.config, epoch)
            losses.append(learner.update(order[place * size : (place + 1) * size], progress.step))
            progress.step += 1
            measures = progress.step in self.evaluation_steps or progress.step in self.probe_steps
            if measures or progress.step % _STEPS_BETWEEN_CHECKS == 0:
                self._count(losses)
                if (measures and not self._tell({"kind": "point", **self._measure()})) or not self._checkpoint_if_due():
                    return False
        return True

    def _count(self, losses: list[torch.Tensor]) -> None:
        self.progress.loss_sum += torch.stack(losses).sum().item()
        self.progress.loss_steps += len(losses)
        losses.clear()
        self._require_finite(self.progress.loss_sum, "the training loss")

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise Diverged(f"{what} became {value} by step {self.progress.step}; try lower learning rates")

    def _measure(self) -> dict[str, Any]:
        progress, labels = self.progress, self.inputs.labels["validation"]
        point: dict[str, Any] = {
            "step": progress.step,
            "epoch": progress.step / self.learner.steps_per_epoch,
            "train_loss": progress.loss_sum / progress.loss_steps,
        }
        progress.loss_sum, progress.loss_steps = 0.0, 0
        evaluates, started = progress.step in self.evaluation_steps, self._clock()
        predicted, signals = self.learner.predict("validation", None if evaluates else self.probe_rows)
        milliseconds = 1000 * (self._clock() - started) / len(predicted)
        self._require_finite(float(predicted.sum()), "a validation probability")
        if progress.step in self.probe_steps:
            on_probe = predicted[self.probe_rows] if evaluates else predicted
            point["percent"] = self.probe_steps[progress.step]
            point["probe"] = self.inputs.task.score(labels[self.probe_rows], on_probe)[self.metric]
        if evaluates:
            point |= {"validation": self.inputs.task.score(labels, predicted), "signals": signals}
            self._keep_if_best(point, predicted, milliseconds)
        return point

    def _clock(self) -> float:
        """On a CPU, this thread's own time: by the wall, a trial would look slow for having had busy neighbours."""
        return time.thread_time() if self.team.device.type == "cpu" else time.perf_counter()

    def _keep_if_best(self, point: dict[str, Any], predicted: np.ndarray, milliseconds: float) -> None:
        progress = self.progress
        progress.evaluations_since_best += 1
        if not progress.best or self._merit(point) > self._merit(progress.best):
            progress.evaluations_since_best = 0
            progress.best |= {"validation": point["validation"], "best_epoch": point["epoch"]}
            progress.best_probabilities = torch.from_numpy(predicted)
            progress.best_weights = {name: value.clone() for name, value in self.learner.model.state_dict().items()}
        # The quickest pass is the one least disturbed by other work on the machine.
        progress.best["inference_ms"] = min(milliseconds, progress.best.get("inference_ms", math.inf))

    def _merit(self, evaluation: dict[str, Any]) -> float:
        return self.inputs.task.merit(self.metric, evaluation["validation"][self.metric])

    def _hand_over(self) -> None:
        progress, model = self.progress, self.learner.model
        assert progress.best_probabilities is not None
        predictions = {"validation": progress.best_probabilities.numpy()}
        if self.order.predict_test:
            model.load_state_dict(progress.best_weights)
            predictions["test"] = self.learner.predict("test")[0]
        embeddings = f"encoder.{model.encoder.embedding_key}"
        parameters = sum(value.numel() for name, value in model.named_parameters() if name != embeddings)
        if self._tell({"kind": "finished", **progress.best, "parameters": parameters}, predictions):
            self._tell(
                {"kind": "weights"},
                {name: value.cpu().contiguous().numpy() for name, value in progress.best_weights.items()},
            )

    def _checkpoint_if_due(self) -> bool:
        due = time.monotonic() - self.checkpointed > 60 * self.order.job.recovery.checkpoint_minutes
        if not self.team.from_leader(due) or self.progress.step == self.learner.steps:
            return True
        buffer = io.BytesIO()
        if self.team.rank == 0:
            model, optimizer = self.learner.model.state_dict(), self.learner.optimizer.state_dict()
            torch.save({"progress": vars(self.progress), "model": model, "optimizer": optimizer}, buffer)
        goes_on = self._tell({"kind": "checkpoint", "step": self.progress.step}, buffer.getvalue())
        self.checkpointed = time.monotonic()
        return goes_on

    def _restore(self, checkpoint: bytes) -> None:
        saved = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self.learner.model.load_state_dict(saved["model"])
        optimizer = self.learner.optimizer  # keeps its own options: the checkpoint's may name other kernels
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]["state"]})
        self.progress = _Progress(**saved["progress"])

    def _tell(self, message: Message, parcel: Any = None) -> bool:
        return bool(self.team.from_leader(self.team.rank == 0 and self.reporter.tell(message, parcel)))

    def _heartbeat(self) -> None:
        self.reporter.heartbeat(self.progress.step / self.learner.steps)
