"""Bidirectional recurrent layers over packed tokens, with a hand-written GRU for the CPU."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msdf.models import fused, kernels
from msdf.models.graphs import Graphed, side_by_side
from msdf.models.packing import Layout, Tokens
from msdf.models.precision import is_bf16_on_gpu

_STEP_UNIT = 8  # steps are rounded up to this, so that few graphs are needed


class Bidirectional(nn.Module):
    """Two one-way layers. The second reads each text reversed, so that neither reads padding before a real token."""

    fuses = False  # use the fused GRU, where it fits
    graphed = False  # use CUDA graphs, which allow only one call in a step

    def __init__(self, cell: type[nn.GRU] | type[nn.LSTM], width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.ahead = cell(width, size)
        self.behind = cell(width, size)

    def forward(self, tokens: Tokens) -> Tokens:
        device = tokens.packed.device
        if self.fuses and isinstance(self.ahead, nn.GRU) and is_bf16_on_gpu(device) and fused.runs_on(device):
            from msdf.models.fused import gru

            if gru.most_teams(device, self.size):
                projected = _project(tokens.packed, self.ahead, self.behind)
                return tokens.like(gru.Scan.apply(*projected, tokens.layout.spans.bounds))
        # CUDA's autocast runs these layers in float16, whose small gradients would vanish without loss scaling.
        with torch.autocast(device.type, enabled=False):
            return tokens.like(self._states(tokens.layout, tokens.packed.to(next(self.parameters()).dtype)))

    def _states(self, layout: Layout, packed: Tensor) -> Tensor:
        if isinstance(self.ahead, nn.GRU) and kernels.is_plain_cpu(packed):
            return _scan_gru(layout, packed, self.ahead, self.behind)
        graphed = self.graphed and packed.is_cuda and torch.is_grad_enabled()
        steps, texts = layout.longest + (-layout.longest % _STEP_UNIT if graphed else 0), len(layout.lengths)
        times = np.stack([layout.positions, steps + layout.positions[layout.mirrored]], 1)
        places = layout.tensor((times * texts + layout.text_of[:, None]).ravel())
        padded = packed.new_zeros(2 * steps * texts, packed.shape[1])
        padded = padded.index_copy(0, places, packed.repeat_interleave(2, 0)).view(2, steps, texts, -1)
        states = self._graphed(Bidirectional._side_by_side, True, padded) if graphed else self._in_turn(padded)
        return states.view(-1, self.size).index_select(0, places).view(len(packed), -1)

    @cached_property
    def _graphed(self) -> Graphed:
        return Graphed(self, self.ahead.mode, Bidirectional._flatten)

    def _flatten(self) -> None:
        self.ahead.flatten_parameters()
        self.behind.flatten_parameters()

    def _in_turn(self, padded: Tensor) -> Tensor:
        return torch.stack([self.ahead(padded[0])[0], self.behind(padded[1])[0]])

    def _side_by_side(self, padded: Tensor) -> Tensor:
        first, second = padded.unbind()
        return torch.stack(side_by_side(lambda: self.ahead(first)[0], lambda: self.behind(second)[0], padded.device))

    def final_states(self, tokens: Tokens) -> Tensor:
        """Each direction's state once it has read the whole text."""
        states = self(tokens)
        return torch.cat([states.last[:, : self.size], states.first[:, self.size :]], 1)


class _Scan(torch.autograd.Function):
    """Both directions of a GRU, differentiated by hand. torch's CPU GRU records some twenty operations a step.

    Rows are sorted by time step, then longest text first. `counts` gives the number of texts left at each step.
    The loops are in NumPy, whose calls on a few rows cost a third of torch's.
    """

    @staticmethod
    @np.errstate(all="ignore")  # divergence is detected from the loss
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, counts: np.ndarray) -> Tensor:
        size, project = weight.shape[2], kernels.product_with_each(weight)
        given, biases = (_by_gate(x.detach().numpy(), size) for x in (inputs, bias[None]))
        # The reset and update gates, the state's share of the candidate, and the candidate.
        gates, states = inputs.new_empty(4, len(inputs), 2, size), inputs.new_empty(len(inputs), 2, size)
        all_gates, all_states, state = gates.numpy(), states.numpy(), np.zeros((counts[0], 2, size), np.float32)
        for rows in _steps(counts):
            reset, update, share, new = own = all_gates[:, rows]
            state, both = state[: len(new)], own[:2]
            np.add(_by_gate(project(state), size), biases, out=own[:3])
            torch.from_numpy(np.add(both, given[:2, rows], out=both)).sigmoid_()
            np.tanh(reset * share + given[2, rows], out=new)
            state = np.add((state - new) * update, new, out=all_states[rows])
        ctx.counts = counts
        ctx.save_for_backward(weight, gates, states)
        return states

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, (reset, update, share, new), states = ctx.saved_tensors
        counts, size, project = ctx.counts, weight.shape[2], kernels.product_with_each(weight.mT)
        earlier = torch.from_numpy(np.arange(counts[0], len(states)) - np.repeat(counts[:-1], counts[1:]))
        before = torch.cat([states.new_zeros(counts[0], 2, size), states.index_select(0, earlier)])
        # How each gate's input moves the state. It does not depend on the gradient, so all steps go at once.
        via_new = torch.ops.aten.tanh_backward(1 - update, new)
        via_reset = torch.ops.aten.sigmoid_backward(via_new * share, reset)
        slopes = torch.stack([via_reset, torch.ops.aten.sigmoid_backward(before - new, update), via_new * reset], 2)
        total, carried = grad.clone(), np.zeros((0, 2, size), np.float32)
        totals, all_slopes, kept = total.numpy(), slopes.numpy(), update.numpy()
        for rows in reversed(_steps(counts)):
            d_state, slope = totals[rows], all_slopes[rows]
            d_state[: len(carried)] += carried
            slope *= d_state[:, :, None]
            carried = d_state * kept[rows] + project(slope.reshape(len(slope), 2, -1))
        d_weight = torch.stack(list(map(kernels.weight_gradient, slopes.flatten(2).unbind(1), before.unbind(1))))
        d_bias = slopes.flatten(2).sum(0)
        torch.mul(via_new, total, out=slopes[:, :, 2])  # the reset gate does not scale the input's share
        return slopes.flatten(2), d_weight, d_bias, None


def _by_gate(values: np.ndarray, size: int) -> np.ndarray:
    """[rows, 2, 3 * size] seen as [3, rows, 2, size]."""
    return values.reshape(len(values), 2, 3, size).transpose(2, 0, 1, 3)


def _steps(counts: np.ndarray) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(counts).tolist()])]


class _Permute(torch.autograd.Function):
    """Reorders rows. The backward pass applies the inverse order, where autograd would add row by row."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, picks: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return rows.index_select(0, picks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.back), None, None


def _project(packed: Tensor, ahead: nn.RNNBase, behind: nn.RNNBase) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens' shares of both directions' gates, then the weights and biases that give the states' shares."""
    w_in, w_state, b_in, b_state = (
        torch.stack(pair) for pair in zip(ahead.parameters(), behind.parameters(), strict=True)
    )
    return kernels.linear(packed, w_in.flatten(0, 1), b_in.flatten()), w_state, b_state


def _scan_gru(layout: Layout, packed: Tensor, ahead: nn.RNNBase, behind: nn.RNNBase) -> Tensor:
    """[tokens, 2 * size]: each token's state in the two directions."""
    order = np.lexsort((-layout.lengths[layout.text_of], layout.positions))
    picks = np.stack([2 * order, 2 * layout.mirrored[order] + 1], 1).ravel()
    inputs, w_state, b_state = _project(packed, ahead, behind)
    there, back = torch.from_numpy(picks), torch.from_numpy(np.argsort(picks))
    in_time = _Permute.apply(inputs.view(len(picks), -1), there, back).view(len(order), 2, -1)
    states = _Scan.apply(in_time, w_state, b_state, np.bincount(layout.positions))
    return _Permute.apply(states.flatten(0, 1), back, there).view(len(order), -1)
