"""Bidirectional LSTM states beside the token vectors, then the maximum over time."""

import torch
from torch import Tensor, nn

from msdf.models.head import Head, classify
from msdf.models.heads.options import RecurrentOptions
from msdf.models.recurrent import Bidirectional
from msdf.models.tokens import Tokens


class Rcnn(Head):
    def __init__(self, width: int, classes: int, options: RecurrentOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.lstm = Bidirectional(nn.LSTM, width, size)
        self.classify = classify(width + 2 * size, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        beside = torch.cat([tokens.packed, self.lstm(tokens).packed], 1)
        return self.classify(tokens.like(beside).max().relu())
