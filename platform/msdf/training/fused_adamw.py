"""Clipping and AdamW for all of a model's tensors in two Triton kernels. Its state is that of torch's AdamW."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from msdf.models.packing import upload

_BLOCK = constexpr(2048)
_FLOATS = constexpr(tl.pointer_type(tl.float32))


@triton.jit
def _places(address: tensor, start: tensor) -> tensor:
    return address.to(_FLOATS) + start + tl.arange(0, _BLOCK)


@triton.jit
def _own_block(blocks: tensor, gradients: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's tensor by number, its block's start there, which places are real, and their gradients."""
    blocks += 3 * tl.program_id(0)
    number, start, count = tl.load(blocks), tl.load(blocks + 1), tl.load(blocks + 2)
    address = tl.load(gradients + number)
    real = (tl.arange(0, _BLOCK) < count.to(tl.int32)) & (address != 0)
    return number, start, real, tl.load(_places(address, start), real, 0.0)


@triton.jit
def _squares(blocks: tensor, gradients: tensor, sums: tensor) -> None:
    _, _, _, grad = _own_block(blocks, gradients)
    tl.store(sums + tl.program_id(0), tl.sum(grad * grad))


@triton.jit
def _update(
    blocks: tensor,
    gradients: tensor,
    addresses: tensor,
    factors: tensor,
    square_sum: tensor,
    clip: tensor,
    first_rate: tensor,
    second_rate: tensor,
    epsilon: tensor,
) -> None:
    number, start, real, grad = _own_block(blocks, gradients)
    addresses += 3 * number
    factors += 3 * number
    weights = _places(tl.load(addresses), start)
    means, squares = _places(tl.load(addresses + 1), start), _places(tl.load(addresses + 2), start)
    weight, mean, square = tl.load(weights, real), tl.load(means, real), tl.load(squares, real)
    grad *= tl.minimum(clip / (tl.sqrt(tl.load(square_sum)) + 1e-6), 1.0)
    mean += first_rate * (grad - mean)
    square += second_rate * (grad * grad - square)
    decay, step_size, correction = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
    tl.store(weights, weight * decay - step_size * mean / (tl.sqrt(square) * correction + epsilon), real)
    tl.store(means, mean, real)
    tl.store(squares, square, real)


class _Tables:
    """What the kernels need that stays the same from step to step."""

    def __init__(self, optimizer: torch.optim.AdamW) -> None:
        self.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.group_sizes = [len(group["params"]) for group in optimizer.param_groups]
        self.steps, addresses, blocks = np.zeros(len(self.parameters), np.float32), [], []
        for number, (parameter, step) in enumerate(zip(self.parameters, torch.from_numpy(self.steps), strict=True)):
            state = optimizer.state[parameter]
            state["step"] = step.fill_(float(state.get("step", 0)))
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = state[name] if name in state else torch.zeros_like(parameter)
            addresses.append([each.data_ptr() for each in (parameter, state["exp_avg"], state["exp_avg_sq"])])
            starts = np.arange(0, parameter.numel(), _BLOCK.value)
            counts = np.minimum(parameter.numel() - starts, _BLOCK.value)
            blocks.append(np.stack([np.full_like(starts, number), starts, counts], 1))
        self.device = self.parameters[0].device
        self.addresses, self.blocks = upload(np.array(addresses), self.device), upload(np.vstack(blocks), self.device)


class FusedAdamW(torch.optim.AdamW):
    """For float32 parameters. torch's own takes the host longer than the GPU, and writes the clipped gradients back."""

    @cached_property
    def _tables(self) -> _Tables:
        return _Tables(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        vars(self).pop("_tables", None)

    def clip_and_step(self, clip: float | None) -> None:
        tables, (first, second) = self._tables, self.defaults["betas"]
        grads: list[Tensor | None] = [each.grad for each in tables.parameters]
        addresses = np.array([0 if each is None else each.data_ptr() for each in grads])
        tables.steps += addresses != 0
        steps = np.maximum(tables.steps, 1, dtype=np.float64)
        settings = [(group["lr"], group["weight_decay"]) for group in self.param_groups]
        rate, decay = np.repeat(settings, tables.group_sizes, 0).T
        factors = np.stack([1 - rate * decay, rate / (1 - first**steps), (1 - second**steps) ** -0.5], 1)
        gradients, grid = upload(addresses, tables.device), (len(tables.blocks),)
        sums = torch.empty(grid, device=tables.device)
        _squares[grid](tables.blocks, gradients, sums)
        _update[grid](
            *(tables.blocks, gradients, tables.addresses, upload(factors.astype(np.float32), tables.device)),
            *(sums.sum(), float(clip or "inf"), 1 - first, 1 - second, self.defaults["eps"]),
            num_warps=8,
        )
