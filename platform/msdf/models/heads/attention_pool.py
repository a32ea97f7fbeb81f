"""Lyu et al.: a mix of mean pooling and attention-weighted pooling."""

import torch
from torch import Tensor, nn

from msdf.models.head import Head, classify
from msdf.models.heads.options import AttentionPoolOptions
from msdf.models.tokens import Tokens


class AttentionPool(Head):
    def __init__(self, width: int, classes: int, options: AttentionPoolOptions) -> None:
        super().__init__(width, classes, options)
        size, self.alpha = options.hidden_dim, options.alpha
        self.project = nn.Linear(width, size)
        self.query = nn.Linear(size, size, bias=False)
        self.key = nn.Linear(size, size, bias=False)
        self.value = nn.Linear(size, size, bias=False) if options.pool_over == "attended" else None
        self.classify = classify(size, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        pad, mask = tokens.layout.pad, tokens.mask
        hidden = self.project(tokens.packed)
        scores = pad(self.query(hidden)) @ pad(self.key(hidden)).mT / hidden.shape[1] ** 0.5
        attention = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1)
        even = (mask / mask.sum(1, keepdim=True))[:, None]
        weights = self.alpha * even + (1 - self.alpha) * (even @ attention)
        if self.value:
            weights, hidden = weights @ attention, self.value(hidden)
        return self.classify((weights @ pad(hidden))[:, 0])
