"""Both directions of a GRU over packed texts, in one kernel for each pass. cuDNN launches several for each time step.

A team of programs takes a group of texts in one direction. Each owns a few of the units, and the team meets at every
step to share its states. Rows are numbered 2 * token + direction.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

_UNITS = 16
_TEXTS, _CHUNK = constexpr(32), constexpr(128)


@triton.jit
def _meet(arrivals: tensor, expected: tensor) -> tensor:
    """Waits until the whole team has come, and can see what each has stored."""
    arrivals += tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    expected += tl.num_programs(0)
    tl.debug_barrier()
    tl.atomic_add(arrivals, 1, sem="release")
    while tl.atomic_add(arrivals, 0, sem="acquire") < expected:
        pass
    tl.debug_barrier()
    return expected


@triton.jit
def _group(bounds: tensor, count: tensor, group: tensor) -> tuple[tensor, tensor, tensor]:
    """Each text's first row in this direction, the stride to its next, and its length."""
    texts, direction = group * _TEXTS + tl.arange(0, _TEXTS)[:, None], tl.program_id(2)
    starts, ends = tl.load(bounds + texts, texts < count, 0), tl.load(bounds + texts + 1, texts < count, 0)
    return tl.where(direction == 0, starts, ends - 1).to(tl.int64) * 2 + direction, 2 - 4 * direction, ends - starts


@triton.jit(do_not_specialize=["count"])
def _forward(
    given: tensor,
    weight: tensor,
    bias: tensor,
    states: tensor,
    before: tensor,
    gates: tensor,
    bounds: tensor,
    count: tensor,
    size: tensor,
    arrivals: tensor,
    UNITS: constexpr,
) -> None:
    units = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    weight += tl.program_id(2) * 3 * size * size
    bias += tl.program_id(2) * 3 * size + units
    reset_bias, update_bias = tl.load(bias, units < size), tl.load(bias + size, units < size)
    share_bias, expected = tl.load(bias + 2 * size, units < size), 0
    for group in range(tl.program_id(1), tl.cdiv(count, _TEXTS), tl.num_programs(1)):
        firsts, stride, lengths = _group(bounds, count, group)
        state = tl.zeros([_TEXTS, UNITS], tl.float32)
        for step in range(tl.max(lengths)):
            rows, real = firsts + step * stride, (step < lengths) & (units < size)
            tl.store(before + rows * size + units, state, real)
            own = given + rows * 3 * size + units
            reset_input, update_input = tl.load(own, real, 0.0), tl.load(own + size, real, 0.0)
            new_input = tl.load(own + 2 * size, real, 0.0)
            expected = _meet(arrivals, expected)
            reset, update, share = tl.zeros_like(state), tl.zeros_like(state), tl.zeros_like(state)
            for begin in tl.range(0, size, _CHUNK, num_stages=4):
                across, down = begin + tl.arange(0, _CHUNK)[None, :], begin + tl.arange(0, _CHUNK)[:, None]
                whole = tl.load(
                    before + rows * size + across, (step < lengths) & (across < size), 0.0, cache_modifier=".cg"
                )
                part, inside = weight + units * size + down, (units < size) & (down < size)
                reset = tl.dot(whole, tl.load(part, inside, 0.0), reset)
                update = tl.dot(whole, tl.load(part + size * size, inside, 0.0), update)
                share = tl.dot(whole, tl.load(part + 2 * size * size, inside, 0.0), share)
            reset, update = (
                tl.sigmoid(reset + reset_bias + reset_input),
                tl.sigmoid(update + update_bias + update_input),
            )
            share += share_bias
            new = 2 * tl.sigmoid(2 * (new_input + reset * share)) - 1  # tanh
            state = new + update * (state - new)
            tl.store(states + rows * size + units, state, real)
            kept = gates + rows * 4 * size + units
            tl.store(kept, reset, real)
            tl.store(kept + size, update, real)
            tl.store(kept + 2 * size, share, real)
            tl.store(kept + 3 * size, new, real)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad: tensor,
    weight: tensor,
    before: tensor,
    gates: tensor,
    d_given: tensor,
    d_projected: tensor,
    bounds: tensor,
    count: tensor,
    size: tensor,
    arrivals: tensor,
    UNITS: constexpr,
) -> None:
    units, expected = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :], 0
    weight += tl.program_id(2) * 3 * size * size
    for group in range(tl.program_id(1), tl.cdiv(count, _TEXTS), tl.num_programs(1)):
        firsts, stride, lengths = _group(bounds, count, group)
        carried = tl.zeros([_TEXTS, UNITS], tl.float32)
        for step in range(tl.max(lengths) - 1, -1, -1):
            rows, real = firsts + step * stride, (step < lengths) & (units < size)
            kept = gates + rows * 4 * size + units
            reset, update = tl.load(kept, real, 0.0), tl.load(kept + size, real, 0.0)
            share, new = tl.load(kept + 2 * size, real, 0.0), tl.load(kept + 3 * size, real, 0.0)
            d_state = carried + tl.load(grad + rows * size + units, real, 0.0)
            d_new = d_state * (1 - update) * (1 - new * new)
            d_reset = d_new * share * reset * (1 - reset)
            d_update = d_state * (tl.load(before + rows * size + units, real, 0.0) - new) * update * (1 - update)
            cells = rows * 3 * size + units
            tl.store(d_projected + cells, d_reset, real)
            tl.store(d_projected + cells + size, d_update, real)
            tl.store(d_projected + cells + 2 * size, d_new * reset, real)
            tl.store(d_given + cells, d_reset, real)
            tl.store(d_given + cells + size, d_update, real)
            tl.store(d_given + cells + 2 * size, d_new, real)
            expected = _meet(arrivals, expected)
            carried = d_state * update
            for begin in tl.range(0, 3 * size, _CHUNK, num_stages=6):
                across, down = begin + tl.arange(0, _CHUNK)[None, :], begin + tl.arange(0, _CHUNK)[:, None]
                shared = (step < lengths) & (across < 3 * size)
                whole = tl.load(d_projected + rows * 3 * size + across, shared, 0.0, cache_modifier=".cg")
                part = tl.load(weight + down * size + units, (units < size) & (down < 3 * size), 0.0)
                carried = tl.dot(whole, part, carried)


@cache
def most_teams(device: torch.device, size: int) -> int:
    """For each direction. All must run at once, so each program needs a multiprocessor to be sure of."""
    return torch.cuda.get_device_properties(device).multi_processor_count // (2 * triton.cdiv(size, _UNITS))


def _launch(kernel: Any, *tensors: Tensor, bounds: Tensor, size: int) -> None:
    count = len(bounds) - 1
    teams = min(triton.cdiv(count, _TEXTS.value), most_teams(bounds.device, size))
    kernel[triton.cdiv(size, _UNITS), teams, 2](
        *tensors, bounds, count, size, bounds.new_zeros(2, teams), _UNITS, num_stages=1, launch_cooperative_grid=True
    )


class Scan(torch.autograd.Function):
    """The inputs' shares of the gates, [tokens, 2 * 3 * size], to the states in float32, [tokens, 2 * size]."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, bias: Tensor, bounds: Tensor) -> Tensor:
        weight, size = weight.to(given.dtype), weight.shape[2]
        states, gates = bias.new_empty(len(given), 2 * size), bias.new_empty(len(given), 2, 4, size)
        before = given.new_empty(len(given), 2, size)
        _launch(_forward, given, weight, bias, states, before, gates, bounds=bounds, size=size)
        ctx.save_for_backward(weight, before, gates, bounds)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, before, gates, bounds = ctx.saved_tensors
        size = weight.shape[2]
        d_given, d_projected = before.new_empty(len(grad), 6 * size), before.new_empty(len(grad), 2, 3 * size)
        _launch(_backward, grad.contiguous(), weight, before, gates, d_given, d_projected, bounds=bounds, size=size)
        d_weight = d_projected.permute(1, 2, 0) @ before.transpose(0, 1)
        return d_given, d_weight, d_projected.sum(0, dtype=torch.float32), None
