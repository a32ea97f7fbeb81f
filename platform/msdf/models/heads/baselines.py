"""The heads that MSDF is compared with. docs/models.md describes each."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models.attention import SelfAttention
from msdf.models.heads.base import Head, classify
from msdf.models.heads.options import (
    AttentionPoolOptions,
    BigruCnnOptions,
    ClsOptions,
    CnnOptions,
    GatOptions,
    LstmOptions,
    RecurrentOptions,
    TransformerOptions,
)
from msdf.models.packing import Tokens
from msdf.models.recurrent import Bidirectional


class Cls(Head):
    """BERT's own classifier: a linear layer on the first token."""

    first_token_only = True

    def __init__(self, width: int, classes: int, options: ClsOptions) -> None:
        super().__init__(width, classes, options)
        self.classify = classify(width, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(tokens.first)


class AttentionPool(Head):
    """Lyu et al.: a mix of mean pooling and attention-weighted pooling."""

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
        scores = pad(self.query(hidden)) @ pad(self.key(hidden)).transpose(1, 2) / hidden.shape[1] ** 0.5
        attention = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1)
        even = (mask / mask.sum(1, keepdim=True))[:, None]
        weights = self.alpha * even + (1 - self.alpha) * (even @ attention)
        if self.value:
            weights, hidden = weights @ attention, self.value(hidden)
        return self.classify((weights @ pad(hidden))[:, 0])


CNN_WIDTHS = (2, 3, 4)


class Cnn(Head):
    """Convolutions of widths 2, 3 and 4, then the maximum over time."""

    def __init__(self, width: int, classes: int, options: CnnOptions) -> None:
        super().__init__(width, classes, options)
        self.convolutions = nn.ModuleList(nn.Linear(span * width, options.filters) for span in CNN_WIDTHS)
        self.classify = classify(len(CNN_WIDTHS) * options.filters, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        windows = tokens.windows(0, max(CNN_WIDTHS) - 1)
        maps = [conv(windows[:, :span].flatten(1)) for span, conv in zip(CNN_WIDTHS, self.convolutions, strict=True)]
        return self.classify(tokens.like(torch.cat(maps, 1)).max().relu())


class BigruCnn(Head):
    """A bidirectional GRU, then the `cnn` head."""

    def __init__(self, width: int, classes: int, options: BigruCnnOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.gru = Bidirectional(nn.GRU, width, size)
        self.cnn = Cnn(2 * size, classes, options)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.cnn(self.gru(tokens))


class Rcnn(Head):
    """Bidirectional LSTM states beside the token vectors, then the maximum over time."""

    def __init__(self, width: int, classes: int, options: RecurrentOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.lstm = Bidirectional(nn.LSTM, width, size)
        self.classify = classify(width + 2 * size, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        beside = torch.cat([tokens.packed, self.lstm(tokens).packed], 1)
        return self.classify(tokens.like(beside).max().relu())


# The original halves until one token is left, which would make the depth depend on the batch's longest text.
DPCNN_HALVINGS = 3


class DpcnnBlock(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Linear(3 * filters, filters) for _ in range(2))

    def forward(self, tokens: Tokens) -> Tokens:
        hidden = tokens.packed
        for convolution in self.convolutions:
            hidden = convolution(tokens.like(hidden.relu()).windows(1, 1).flatten(1))
        return tokens.like(tokens.packed + hidden)


class Dpcnn(Head):
    """A region convolution, then residual blocks that halve the length."""

    def __init__(self, width: int, classes: int, options: CnnOptions) -> None:
        super().__init__(width, classes, options)
        self.region = nn.Linear(3 * width, options.filters)
        self.first = DpcnnBlock(options.filters)
        self.blocks = nn.ModuleList(DpcnnBlock(options.filters) for _ in range(DPCNN_HALVINGS))
        self.classify = classify(options.filters, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        tokens = self.first(tokens.like(self.region(tokens.windows(1, 1).flatten(1))))
        for block in self.blocks:
            pooled = tokens.like(tokens.windows(0, 2, -torch.inf).amax(1))
            tokens = block(pooled.sliced(0, 2))
        return self.classify(tokens.max())


class Lstm(Head):
    """A bidirectional LSTM on word vectors learned from scratch."""

    def __init__(self, width: int, classes: int, options: LstmOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.dropout = nn.Dropout(options.dropout or 0.0)
        self.lstm = Bidirectional(nn.LSTM, width, size)
        self.classify = classify(2 * size, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(self.lstm(tokens.like(self.dropout(tokens.packed))).max())


class TransformerLayer(nn.Module):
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
    """A small pre-norm Transformer on word vectors learned from scratch."""

    def __init__(self, width: int, classes: int, options: TransformerOptions) -> None:
        super().__init__(width, classes, options)
        dropout = options.dropout or 0.0
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential(
            *(TransformerLayer(width, options.num_heads or 1, dropout) for _ in range(options.num_layers))
        )
        self.norm = nn.LayerNorm(width)
        self.classify = classify(width, classes, dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        layout, width = tokens.layout, tokens.packed.shape[1]
        feature = torch.arange(width, device=layout.device)
        angles = layout.tensor(layout.positions)[:, None] * 10_000 ** (-(feature - feature % 2) / width)
        positions = (angles + feature % 2 * torch.pi / 2).sin()  # sines and cosines in turn
        tokens = self.layers(tokens.like(self.dropout(tokens.packed * width**0.5 + positions)))
        return self.classify(tokens.like(self.norm(tokens.packed)).mean())


class GatLayer(nn.Module):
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
    """Graph attention over word vectors learned from scratch. A token's neighbours are those within a window."""

    def __init__(self, width: int, classes: int, options: GatOptions) -> None:
        super().__init__(width, classes, options)
        self.layers = nn.Sequential(*(GatLayer(width, options) for _ in range(options.num_layers)))
        self.classify = classify(width, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(self.layers(tokens).mean())
