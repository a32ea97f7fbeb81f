"""AdamW's parameter groups, its step, and the learning-rate schedule."""

import math
from itertools import pairwise

import torch

from msdf.config.schema import TrainConfig
from msdf.models import fused
from msdf.models.classifier import Classifier
from msdf.models.shared_tokens import MARKS

_RESTART_PEAK = 0.5


def make_optimizer(model: Classifier, config: TrainConfig, scales_loss: bool) -> torch.optim.AdamW:
    """Also freezes the lower layers. Each group's `peak_lr` is its rate at the top of the schedule."""
    assert config.lr and config.head_lr
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if name.startswith("encoder."):
            level = model.encoder.level_of(name)
            rate = config.lr * config.layer_decay ** (model.encoder.depth - level)
            if name == f"encoder.{MARKS}":  # new, like the head
                rate = config.head_lr
            if config.frozen_layers and level <= config.frozen_layers:
                parameter.requires_grad_(False)
        else:
            rate = getattr(config, model.options.own_rates.get(name.removeprefix("head."), "head_lr"))
        # Word embeddings do not decay, or the rows of words that the data lacks would only shrink.
        decays = parameter.dim() > 1 and name != f"encoder.{model.encoder.embedding_key}"
        if parameter.requires_grad:
            groups.setdefault((rate, config.weight_decay if decays else 0.0), []).append(parameter)
    settings = [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    plain = all(each.dtype == torch.float32 for each in model.parameters())
    if model.packed and plain and not scales_loss and fused.runs_on(model.device):
        from msdf.training.fused_adamw import FusedAdamW

        return FusedAdamW(settings)
    return torch.optim.AdamW(settings, fused=True)


def take_step(optimizer: torch.optim.AdamW, scaler: torch.amp.GradScaler, clip: float | None) -> None:
    """With loss scaling, a step whose gradients overflow is skipped."""
    if hasattr(optimizer, "clip_and_step"):
        optimizer.clip_and_step(clip)
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if clip and scaler.is_enabled():
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
    elif clip:
        clip_next_step(optimizer, parameters, clip)
    scaler.step(optimizer)
    scaler.update()


def clip_next_step(optimizer: torch.optim.AdamW, parameters: list[torch.Tensor], limit: float) -> None:
    """torch's fused AdamW divides by `grad_scale` as it reads the gradients, which spares a pass over them."""
    norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], foreach=True)
    optimizer.grad_scale = ((norm + 1e-6) / limit).clamp(min=1)  # type: ignore[attr-defined]


def cycle_factor(step: int, ends: list[int], config: TrainConfig) -> float:
    """Each restart runs the schedule again, with a lower peak."""
    start, end = next(cycle for cycle in pairwise([0, *ends]) if step < cycle[1] or cycle[1] == ends[-1])
    return rate_factor(step - start, end - start, config) * (_RESTART_PEAK if start else 1)


def rate_factor(step: int, steps: int, config: TrainConfig) -> float:
    """The share of the peak rate used by update `step`, counted from 0. No update has a rate of zero."""
    if config.schedule == "constant":
        return 1.0
    warmup = round(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    left = (steps - step) / (steps - warmup)
    return left if config.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
