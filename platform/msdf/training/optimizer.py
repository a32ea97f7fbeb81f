"""AdamW's parameter groups and the learning-rate schedule."""

import math

import torch

from msdf.config.schema import TrainConfig
from msdf.models.classifier import Classifier


def make_optimizer(model: Classifier, config: TrainConfig) -> torch.optim.AdamW:
    """Also freezes the lower layers. Each group's `peak_lr` is its rate at the top of the schedule."""
    assert config.lr and config.head_lr
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if name.startswith("encoder."):
            level = model.encoder.level_of(name)
            rate = config.lr * config.layer_decay ** (model.encoder.depth - level)
            if config.frozen_layers and level <= config.frozen_layers:
                parameter.requires_grad_(False)
        else:
            rate = getattr(config, model.options.own_rates.get(name.removeprefix("head."), "head_lr"))
        # Word embeddings do not decay, or the rows of words that the data lacks would only shrink.
        decays = parameter.dim() > 1 and name != f"encoder.{model.encoder.embedding_key}"
        if parameter.requires_grad:
            groups.setdefault((rate, config.weight_decay if decays else 0.0), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
        fused=model.device.type == "cpu" or model.packed or None,
    )


def clip_next_step(optimizer: torch.optim.AdamW, parameters: list[torch.Tensor], limit: float) -> None:
    norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], foreach=True)
    if optimizer.defaults["fused"]:  # divides by this as it reads the gradients, which spares a pass over them
        optimizer.grad_scale = ((norm + 1e-6) / limit).clamp(min=1)  # type: ignore[attr-defined]
    else:
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)


def rate_factor(step: int, steps: int, config: TrainConfig) -> float:
    """The share of the peak rate used by update `step`, counted from 0. No update has a rate of zero."""
    if config.schedule == "constant":
        return 1.0
    warmup = round(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    left = (steps - step) / (steps - warmup)
    return left if config.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
