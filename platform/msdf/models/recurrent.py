"""Bidirectional recurrent layers that never read padding."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from msdf.models import kernels
from msdf.models.graphs import Graphed, side_by_side
from msdf.models.gru_scan import scan
from msdf.models.layout import Layout
from msdf.models.tokens import Tokens

_STEP_UNIT = 8  # steps are rounded up to this, so that few graphs are needed


class Bidirectional(nn.Module):
    """Two one-way layers, the second over each text reversed, so that padding always comes after the real tokens."""

    graphed = False  # on a GPU; it must then be called once in a step

    def __init__(self, cell: type[nn.GRU] | type[nn.LSTM], width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.ahead = cell(width, size)
        self.behind = cell(width, size)

    def forward(self, tokens: Tokens) -> Tokens:
        # CUDA's autocast runs these layers in float16, whose small gradients would vanish without loss scaling.
        with torch.autocast(tokens.packed.device.type, enabled=False):
            return tokens.like(self._states(tokens.layout, tokens.packed.to(next(self.parameters()).dtype)))

    def _states(self, layout: Layout, packed: Tensor) -> Tensor:
        if isinstance(self.ahead, nn.GRU) and kernels.is_plain_cpu(packed):
            return scan(layout, packed, self.ahead, self.behind)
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
