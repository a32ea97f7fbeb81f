"""Bidirectional recurrent layers that never read padding."""

import torch
from torch import Tensor, nn

from msdf.models import kernels
from msdf.models.gru_scan import scan
from msdf.models.tokens import Tokens


class Bidirectional(nn.Module):
    """Two one-way layers, the second over each text reversed, so that padding always comes after the real tokens."""

    def __init__(self, cell: type[nn.GRU] | type[nn.LSTM], width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.ahead = cell(width, size, batch_first=True)
        self.behind = cell(width, size, batch_first=True)

    def forward(self, tokens: Tokens) -> Tokens:
        # CUDA's autocast runs these layers in float16, whose small gradients would vanish without loss scaling.
        with torch.autocast(tokens.packed.device.type, enabled=False):
            return self._states(tokens.like(tokens.packed.to(next(self.parameters()).dtype)))

    def _states(self, tokens: Tokens) -> Tokens:
        layout = tokens.layout
        if isinstance(self.ahead, nn.GRU) and kernels.is_plain_cpu(tokens.packed):
            return tokens.like(scan(layout, tokens.packed, self.ahead, self.behind))
        mirrored = layout.tensor(layout.mirrored)
        ahead = layout.pack(self.ahead(tokens.padded)[0])
        behind = layout.pack(self.behind(layout.pad(tokens.packed.index_select(0, mirrored)))[0])
        return tokens.like(torch.cat([ahead, behind.index_select(0, mirrored)], 1))

    def final_states(self, tokens: Tokens) -> Tensor:
        """Each direction's state once it has read the whole text."""
        states = self(tokens)
        return torch.cat([states.last[:, : self.size], states.first[:, self.size :]], 1)
