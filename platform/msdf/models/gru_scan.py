"""Both directions of a GRU over packed tokens, for the CPU.

torch runs a CPU GRU as some twenty recorded operations a step and direction. This runs five forward and three backward
for both directions together, on the texts that have not yet ended.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msdf.models import kernels
from msdf.models.layout import Layout


class _Scan(torch.autograd.Function):
    """Rows are in order of time, longest text first, so each step's texts are the first `count` of the step before."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, counts: list[int]) -> Tensor:
        size = weight.shape[2]
        recurrent, gates = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
        states = inputs.new_empty(len(inputs), 2, size)
        transposed, bias = weight.transpose(1, 2).contiguous(), bias[:, None]
        columns = (
            *inputs.split([2 * size, size], 2),
            recurrent,
            *recurrent.split([2 * size, size], 2),
            gates[..., : 2 * size],
            *gates.split(size, 2),
            states,
        )
        state = inputs.new_zeros(counts[0], 2, size)
        for in_rz, in_n, rec, rec_rz, rec_n, rz, reset, update, new, out in _steps(columns, counts):
            state = state[: len(out)] if len(out) < len(state) else state
            rec.copy_(torch.baddbmm(bias, state.transpose(0, 1), transposed).transpose(0, 1))
            torch.add(in_rz, rec_rz, out=rz).sigmoid_()
            new.copy_(torch.addcmul(in_n, reset, rec_n).tanh_())
            state = torch.lerp(new, state, update, out=out)
        ctx.counts = counts
        ctx.save_for_backward(weight, recurrent, gates, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, recurrent, gates, states = ctx.saved_tensors
        counts, size = ctx.counts, weight.shape[2]
        reset, update, new = gates.split(size, 2)
        earlier = torch.from_numpy(np.arange(counts[0], len(states)) - np.repeat(counts[:-1], counts[1:]).astype(int))
        before = torch.cat([states.new_zeros(counts[0], 2, size), states.index_select(0, earlier)])
        # How each gate's input moves the state. It does not depend on the gradient, so all steps go at once.
        via_new = (1 - update) * (1 - new * new)
        via_reset = via_new * recurrent[..., 2 * size :] * reset * (1 - reset)
        slopes = torch.stack([via_reset, (before - new) * update * (1 - update), via_new * reset], 2)
        total, carried = grad.clone(), None
        columns = (total, total[:, :, None], slopes, slopes.flatten(2), update)
        for d_state, spread, slope, d_recurrent, kept in reversed(_steps(columns, counts)):
            if carried is not None:
                d_state[: carried.shape[1]].add_(carried.transpose(0, 1))
            slope.mul_(spread)
            carried = torch.baddbmm((d_state * kept).transpose(0, 1), d_recurrent.transpose(0, 1), weight)
        d_weight = torch.bmm(slopes.flatten(2).permute(1, 2, 0), before.transpose(0, 1))
        d_bias = slopes.flatten(2).sum(0)
        torch.mul(via_new, total, out=slopes[:, :, 2])  # the reset gate does not scale the input's share
        return slopes.flatten(2), d_weight, d_bias, None


def _steps(columns: tuple[Tensor, ...], counts: list[int]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(column.split(counts) for column in columns), strict=True))


def scan(layout: Layout, packed: Tensor, ahead: nn.RNNBase, behind: nn.RNNBase) -> Tensor:
    """[tokens, 2 * size]: each token's state in the two directions."""
    order = np.lexsort((-layout.lengths[layout.text_of], layout.positions))
    picks = np.stack([2 * order, 2 * layout.mirrored[order] + 1], 1).ravel()
    w_in, w_state, b_in, b_state = (
        torch.stack(pair) for pair in zip(ahead.parameters(), behind.parameters(), strict=True)
    )
    inputs = kernels.linear(packed, w_in.flatten(0, 1), b_in.flatten()).view(len(picks), -1)
    in_time = inputs.index_select(0, torch.from_numpy(picks)).view(len(order), 2, -1)
    states = _Scan.apply(in_time, w_state, b_state, np.bincount(layout.positions).tolist())
    return states.flatten(0, 1).index_select(0, torch.from_numpy(np.argsort(picks))).view(len(order), -1)
