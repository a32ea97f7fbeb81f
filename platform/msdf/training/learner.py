"""A model and its optimizer: one update, or one pass of prediction, at a time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from msdf.config.schema import Job
from msdf.models.classifier import Classifier, predict_rows
from msdf.models.graphs import release_memory
from msdf.models.packing import upload
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.optimizer import clip_next_step, make_optimizer, rate_factor

T = TypeVar("T")


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")  # the CPU's, CUDA's and its libraries'
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


class Learner:
    def __init__(
        self, job: Job, inputs: Inputs, context: DistributedContext, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self.config = config = job.train
        assert config.epochs and config.max_length and config.seed is not None, "the job must be resolved"
        self.inputs, self.context, self.heartbeat = inputs, context, heartbeat
        self.max_length = config.max_length
        task, targets = inputs.task, inputs.labels["train"]
        chosen = task.training_rows(targets, config)
        self.rows = np.arange(len(targets)) if chosen is None else chosen
        self.steps_per_epoch = math.ceil(len(self.rows) / config.batch_size)
        self.steps = self.steps_per_epoch * config.epochs
        self.micro_batch_size = min(config.micro_batch_size or config.batch_size, config.batch_size)
        self.batch_tokens = config.micro_batch_size and config.micro_batch_size * self.max_length

        native_bf16 = context.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = config.precision == "bf16" or (config.precision == "auto" and native_bf16)
        # On a GPU in float32 there are no graphs, and packing has not been timed.
        packed = (
            (context.device.type == "cpu" or (self.bf16 and native_bf16)) if config.packed is None else config.packed
        )
        self.model = Classifier(inputs.encoder_spec, job.model, task.outputs, packed, config.seed).to(context.device)
        self.optimizer = make_optimizer(self.model, config)
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.row_losses = task.loss(targets[self.rows], config, context.device)
        if packed and context.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and batches have many

    def update(self, batch: np.ndarray, step: int) -> Tensor:
        """One optimizer step on the whole group's batch. Returns its mean loss, still on the device."""
        loss = self.gradients(batch, step)
        if self.config.clip:
            clip_next_step(self.optimizer, self.parameters, self.config.clip)
        factor = rate_factor(step, self.steps, self.config)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizer.step()
        return loss

    def gradients(self, batch: np.ndarray, step: int) -> Tensor:
        loss = self._within_memory(lambda: self._backward(self.context.share(batch), len(batch), step))
        return self.context.add_up(self.parameters, loss)

    def predict(self, split: str, rows: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, float]]:
        tokens = self.inputs.tokens[split]
        mine = self.context.share(np.arange(len(tokens)) if rows is None else rows)
        with self._precision():
            part, signals = self._within_memory(
                lambda: predict_rows(
                    self.model, self.inputs.task, tokens, self.max_length, mine, self.batch_tokens, self.heartbeat
                )
            )
        return self.context.rejoin(part), signals

    def _backward(self, rows: np.ndarray, batch_size: int, step: int) -> Tensor:
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        self._seed_dropout(step)
        total = torch.zeros((), device=self.context.device)
        for start in range(0, len(rows), self.micro_batch_size):
            part = rows[start : start + self.micro_batch_size]
            with self._precision():
                logits = self.model(*self.inputs.tokens["train"].take(part, self.max_length))
            labels = upload(self.inputs.labels["train"][part], self.context.device)
            loss = self.row_losses(logits, labels).sum() / batch_size
            loss.backward()
            total += loss.detach()
            self.heartbeat()
        return total

    def _seed_dropout(self, step: int) -> None:
        """From the step, so that neither an evaluation nor a restart changes the masks that follow."""
        seed = int(np.random.SeedSequence([self.config.seed or 0, 3, step, self.context.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.context.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.context.device.type, torch.bfloat16, enabled=self.bf16)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Halve the micro-batch until the work fits. The global batch stays as it is."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error) or self.batch_tokens == 1:
                    raise
            # Outside the handler, where the traceback no longer holds the activations.
            halved = self.micro_batch_size // 2
            self.micro_batch_size, self.batch_tokens = max(halved, 1), max(halved * self.max_length, 1)
            release_memory()
