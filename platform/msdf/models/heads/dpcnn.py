"""A region convolution, then residual blocks that halve the length."""

import torch
from torch import Tensor, nn

from msdf.models.head import Head, classify
from msdf.models.heads.options import CnnOptions
from msdf.models.tokens import Tokens

# Fixed, where the original halves until one place is left: that count would depend on the batch's longest text.
HALVINGS = 3


class Block(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Linear(3 * filters, filters) for _ in range(2))

    def forward(self, tokens: Tokens) -> Tokens:
        hidden = tokens.packed
        for convolution in self.convolutions:
            hidden = convolution(tokens.like(hidden.relu()).windows(1, 1).flatten(1))
        return tokens.like(tokens.packed + hidden)


class Dpcnn(Head):
    def __init__(self, width: int, classes: int, options: CnnOptions) -> None:
        super().__init__(width, classes, options)
        self.region = nn.Linear(3 * width, options.filters)
        self.first = Block(options.filters)
        self.blocks = nn.ModuleList(Block(options.filters) for _ in range(HALVINGS))
        self.classify = classify(options.filters, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        tokens = self.first(tokens.like(self.region(tokens.windows(1, 1).flatten(1))))
        for block in self.blocks:
            pooled = tokens.like(tokens.windows(0, 2, -torch.inf).amax(1))
            tokens = block(pooled.select(tokens.layout.positions % 2 == 0))
        return self.classify(tokens.max())
