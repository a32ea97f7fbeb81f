"""A small pre-norm Transformer on word vectors learned from scratch."""

import torch
from torch import Tensor, nn

from msdf.models.attention import SelfAttention
from msdf.models.head import Head, classify
from msdf.models.heads.options import TransformerOptions
from msdf.models.tokens import Tokens


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tokens) -> Tokens:
        hidden = tokens.packed + self.dropout(self.attention(tokens.like(self.norm(tokens.packed))))
        return tokens.like(hidden + self.dropout(self.feed_forward(hidden)))


class Transformer(Head):
    def __init__(self, width: int, classes: int, options: TransformerOptions) -> None:
        super().__init__(width, classes, options)
        dropout = options.dropout or 0.0
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential(*(Layer(width, options.num_heads or 1, dropout) for _ in range(options.num_layers)))
        self.norm = nn.LayerNorm(width)
        self.classify = classify(width, classes, dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        layout, width = tokens.layout, tokens.packed.shape[1]
        feature = torch.arange(width, device=layout.device)
        angles = layout.tensor(layout.positions)[:, None] * 10_000 ** (-(feature - feature % 2) / width)
        positions = (angles + feature % 2 * torch.pi / 2).sin()  # sines and cosines in turn
        tokens = self.layers(tokens.like(self.dropout(tokens.packed * width**0.5 + positions)))
        return self.classify(tokens.like(self.norm(tokens.packed)).mean())
