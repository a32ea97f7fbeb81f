"""Graph attention over word vectors learned from scratch. A token's neighbours are those within a window."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models.head import Head, classify
from msdf.models.heads.options import GatOptions
from msdf.models.tokens import Tokens


class Layer(nn.Module):
    def __init__(self, width: int, options: GatOptions) -> None:
        super().__init__()
        self.heads, self.window = options.num_heads or 1, options.window
        self.dropout = nn.Dropout(options.dropout or 0.0)
        self.project = nn.Linear(width, width, bias=False)
        self.score = nn.Parameter(torch.randn(2, self.heads, width // self.heads) * (self.heads / width) ** 0.5)

    def forward(self, tokens: Tokens) -> Tokens:
        hidden = self.project(self.dropout(tokens.packed))
        as_centre, as_neighbour = (hidden.unflatten(1, (1, self.heads, -1)) * self.score).sum(-1).unbind(1)
        scores = as_centre[:, None] + tokens.like(as_neighbour).windows(self.window, self.window, -torch.inf)
        weights = functional.leaky_relu(scores, 0.2).softmax(1)
        neighbours = tokens.like(hidden).windows(self.window, self.window).unflatten(2, (self.heads, -1))
        return tokens.like(tokens.packed + functional.elu((weights[..., None] * neighbours).sum(1).flatten(1)))


class Gat(Head):
    def __init__(self, width: int, classes: int, options: GatOptions) -> None:
        super().__init__(width, classes, options)
        self.layers = nn.Sequential(*(Layer(width, options) for _ in range(options.num_layers)))
        self.classify = classify(width, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(self.layers(tokens).mean())
