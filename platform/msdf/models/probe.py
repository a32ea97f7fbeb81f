"""A linear layer on the mean of a text's token vectors. Its logits are added to the head's."""

import torch
from torch import Tensor, nn


class LinearProbe(nn.Module):
    """Starts at zero. `training/warm_start.py` fits it before the first step."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(width))
        self.weight = nn.Parameter(torch.zeros(outputs, width))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def features(self, means: Tensor) -> Tensor:
        """Centred and of length 1, so that one range of penalties suits every encoder."""
        return nn.functional.normalize(means.float() - self.centre)

    def forward(self, means: Tensor) -> Tensor:
        with torch.autocast(means.device.type, enabled=False):
            return nn.functional.linear(self.features(means), self.weight, self.bias)
