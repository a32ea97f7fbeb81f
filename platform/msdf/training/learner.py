"""A model and its optimizer: one update, or one pass of prediction, at a time."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from msdf.config.schema import Job, TrainConfig
from msdf.environment import gpu_preview
from msdf.models.adapters import add_adapters
from msdf.models.classifier import Classifier, map_rows
from msdf.models.graphs import release_memory
from msdf.models.kernels import train_in_bf16
from msdf.models.packing import upload
from msdf.models.precision import compute_type, computing_in
from msdf.models.probe import LinearProbe
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.optimizer import cycle_factor, make_optimizer, take_step
from msdf.training.sampling import batches_from, drop_tokens, training_rows
from msdf.training.warm_start import carry_head, fit_probe, probe_rows

T = TypeVar("T")
_KEPT_PROBES = 8


def is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")  # the CPU's, CUDA's and its libraries'
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


class Learner:
    @classmethod
    def holding(
        cls,
        weights: dict[str, np.ndarray],
        job: Job,
        inputs: Inputs,
        context: DistributedContext,
        heartbeat: Callable[[], None],
    ) -> "Learner":
        """To predict with a finished model's weights, in which any adapters are merged."""
        plain = job.model_copy(update={"train": job.train.model_copy(update={"lora_rank": 0})})
        learner = cls(plain, inputs, context, heartbeat)
        learner.model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        return learner

    def __init__(
        self, job: Job, inputs: Inputs, context: DistributedContext, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self.config = config = job.train
        assert config.epochs and config.max_length and config.seed is not None, "the job must be resolved"
        self.inputs, self.context, self.heartbeat = inputs, context, heartbeat
        self.max_length, self.reading = config.max_length, (job.model.layers, bool(job.model.mark_shared_tokens))
        self.tokens = {split: replace(each, long_texts=config.long_texts) for split, each in inputs.tokens.items()}
        task, targets = inputs.task, inputs.labels["train"]
        self.rows = training_rows(task, targets, config)
        self.steps_per_epoch = math.ceil(len(self.rows) / config.batch_size)
        self.cycle_ends = [self.steps_per_epoch * epochs for epochs in config.cycle_ends]
        self.steps = self.cycle_ends[-1]
        self.micro_batch_size = min(config.micro_batch_size or config.batch_size, config.batch_size)
        self.batch_tokens = config.micro_batch_size and config.micro_batch_size * self.max_length

        self.dtype, packed = compute_type(config.precision, context.device), config.packed is not False
        if config.packed is None and context.device.type == "cuda" and not gpu_preview():
            packed = self.dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False)
        if config.lora_rank and context.device.type == "cuda":
            packed = False  # the fused layers would read past the adapters
        self.model = Classifier(
            inputs.encoder_spec, job.model, task.outputs, packed, config.seed, context.device, task.has_threshold
        )
        self.model.in_chunks = config.long_texts == "chunks"
        if inputs.earlier_head and inputs.earlier_head.arch == job.model.arch:
            carry_head(self.model, inputs.earlier_head)
        if config.precision == "auto":
            train_in_bf16(self.model)
        if config.lora_rank:
            add_adapters(self.model, config.lora_rank)
        scales_loss = self.dtype == torch.float16
        # From torch's own first scale, a short trial would lose several steps to overflow.
        self.scaler = torch.amp.GradScaler(context.device.type, 2.0**12, growth_interval=500, enabled=scales_loss)
        self.optimizer = make_optimizer(self.model, config, scales_loss)
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.row_losses = task.loss(targets[self.rows], config, context.device)
        if packed and context.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and batches have many

    def batches(self, step: int = 0) -> Iterator[np.ndarray]:
        return batches_from(self.inputs.task, self.rows, self.inputs.labels["train"], self.config, step)

    def update(self, batch: np.ndarray, step: int) -> Tensor:
        """One optimizer step on the whole group's batch. Returns its mean loss, still on the device."""
        loss = self.gradients(batch, step)
        factor = cycle_factor(step, self.cycle_ends, self.config)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        take_step(self.optimizer, self.scaler, self.config.clip)
        return loss

    def gradients(self, batch: np.ndarray, step: int) -> Tensor:
        loss = self._within_memory(lambda: self._backward(self.context.share(batch), len(batch), step))
        return self.context.add_up(self.parameters, loss)

    def predict(self, split: str, rows: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, float]]:
        logits = self._map(self.model, self.model.classes, split, rows)
        task, threshold = self.inputs.task, self.model.threshold
        predicted = task.predictions(logits).numpy()
        if threshold is not None:
            predicted = task.with_threshold(predicted, threshold.item())
        return predicted, self.model.head.signals()

    def calibrate(self) -> tuple[np.ndarray, dict[str, float]]:
        """Fits the model's temperature and threshold, if any. Returns what `predict` then gives for validation."""
        task, targets, temperature = self.inputs.task, self.inputs.labels["validation"], self.model.temperature
        if temperature is not None:
            temperature.fill_(1)
        logits = self._map(self.model, self.model.classes, "validation")
        if temperature is not None and logits.isfinite().all():
            logits /= temperature.fill_(task.temperature(targets, logits.numpy())).cpu()
        predicted = task.decided(targets, {"validation": task.predictions(logits).numpy()})["validation"]
        if self.model.threshold is not None:
            self.model.threshold.fill_(float(predicted[0, -1]))
        return predicted, self.model.head.signals()

    def warm_start(self) -> None:
        """Before the first step, as the encoder must still be the pretrained one."""
        if self.model.probe is not None:
            self.model.probe.load_state_dict(self._fitted_probe(self.rows, self.config)[0].state_dict())

    def predict_frozen(self, with_test: bool = True) -> dict[str, np.ndarray]:
        """Before the first step: a linear model's predictions from the frozen encoder's vectors, by split."""
        plain = self.config.model_copy(update={"remedy": "none"})
        probe, validation = self._fitted_probe(np.arange(len(self.inputs.labels["train"])), plain)
        logits = {"validation": probe(validation).detach()}
        if with_test:
            model, on_device = self.model, copy.deepcopy(probe).to(self.context.device)
            logits["test"] = self._map(lambda *texts: on_device(model.mean_vectors(*texts)), model.classes, "test")
        task, targets = self.inputs.task, self.inputs.labels["validation"]
        return task.decided(targets, {split: task.predictions(each).numpy() for split, each in logits.items()})

    def _fitted_probe(self, rows: np.ndarray, config: TrainConfig) -> tuple[LinearProbe, Tensor]:
        """With the validation split's vectors. The key holds all that they depend on, so a trial can be rerun alone."""
        task, labels, rows = self.inputs.task, self.inputs.labels, probe_rows(rows, self.model.classes)
        encoding = (self.reading, self.max_length, self.dtype, self.model.packed, self.batch_tokens)
        key = (*encoding, config.long_texts, config.remedy, config.focal_gamma, rows.tobytes())
        if not all(self.context.gather(key in self.inputs.probes)):
            train = self.means("train", rows), torch.tensor(labels["train"][rows])
            validation = self.means("validation"), torch.tensor(labels["validation"])
            loss = task.loss(labels["train"][rows], config, torch.device("cpu"))
            probe = fit_probe(train, validation, task.outputs, loss, self.heartbeat)
            if len(self.inputs.probes) == _KEPT_PROBES:
                del self.inputs.probes[next(iter(self.inputs.probes))]
            self.inputs.probes[key] = self.context.from_leader(probe), validation[0]
        return self.inputs.probes[key]

    def means(self, split: str, rows: np.ndarray | None = None) -> Tensor:
        return self._map(self.model.mean_vectors, self.model.encoder.width, split, rows)

    def _map(self, compute: Callable[..., Tensor], width: int, split: str, rows: np.ndarray | None = None) -> Tensor:
        """On the CPU, from every worker's share of the rows."""
        tokens = self.tokens[split]
        mine = self.context.share(np.arange(len(tokens)) if rows is None else rows)
        with computing_in(self.dtype, self.context.device):
            part = self._within_memory(
                lambda: map_rows(
                    self.model, compute, width, tokens, self.max_length, mine, self.batch_tokens, self.heartbeat
                )
            )
        return torch.from_numpy(self.context.rejoin(part.cpu().numpy()))

    def _backward(self, rows: np.ndarray, batch_size: int, step: int) -> Tensor:
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        self._seed_dropout(step)
        total = torch.zeros((), device=self.context.device)
        if not len(rows):
            self.scaler.scale(total)  # a scaler cannot step before its first call, and this worker steps too
        for start in range(0, len(rows), self.micro_batch_size):
            part = rows[start : start + self.micro_batch_size]
            texts = drop_tokens(*self.tokens["train"].take(part, self.max_length), part, self.config, step)
            with computing_in(self.dtype, self.context.device):
                logits = self.model(*texts)
            labels = upload(self.inputs.labels["train"][part], self.context.device)
            loss = self.row_losses(logits, labels).sum() / batch_size
            self.scaler.scale(loss).backward()
            total += loss.detach()
            self.heartbeat()
        return total

    def _seed_dropout(self, step: int) -> None:
        """From the step, so that neither an evaluation nor a restart changes the masks that follow."""
        seed = int(np.random.SeedSequence([self.config.seed or 0, 3, step, self.context.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.context.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Halve the micro-batch until the work fits. The global batch stays as it is."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.batch_tokens == 1:
                    raise
            # Outside the handler, where the traceback no longer holds the activations.
            halved = self.micro_batch_size // 2
            self.micro_batch_size, self.batch_tokens = max(halved, 1), max(halved * self.max_length, 1)
            release_memory()
