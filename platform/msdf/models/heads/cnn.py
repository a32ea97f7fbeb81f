"""Convolutions of widths 2, 3 and 4, then the maximum over time."""

import torch
from torch import Tensor, nn

from msdf.models.head import Head, classify
from msdf.models.heads.options import CnnOptions
from msdf.models.tokens import Tokens

WIDTHS = (2, 3, 4)


class Cnn(Head):
    def __init__(self, width: int, classes: int, options: CnnOptions) -> None:
        super().__init__(width, classes, options)
        self.convolutions = nn.ModuleList(nn.Linear(span * width, options.filters) for span in WIDTHS)
        self.classify = classify(len(WIDTHS) * options.filters, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        windows = tokens.windows(0, max(WIDTHS) - 1)
        maps = [conv(windows[:, :span].flatten(1)) for span, conv in zip(WIDTHS, self.convolutions, strict=True)]
        return self.classify(tokens.like(torch.cat(maps, 1)).max().relu())
