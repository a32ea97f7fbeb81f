"""Self-attention over packed tokens: texts of like length are attended together as one dense block."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models import kernels
from msdf.models.layout import Layout
from msdf.models.tokens import Tokens

# On a CPU, starting another block costs about as much as this many attention cells times the model's width.
_BLOCK_COST = 1_000_000
_MASKED = -1e9


@dataclass(frozen=True)
class _Plan:
    shapes: list[tuple[int, int]]  # each block's (texts * heads, length)
    biases: list[Tensor]
    sources: Tensor  # for each row of the blocks, its row among [tokens * heads]
    places: Tensor  # the reverse, for real tokens


def _group(lengths: np.ndarray, width: float) -> list[list[int]]:
    blocks: list[list[int]] = []
    cells, wasted = (lengths**2).tolist(), 0
    for text in np.argsort(-lengths, kind="stable").tolist():
        wasted += cells[blocks[-1][0]] - cells[text] if blocks else 0
        if not blocks or wasted * width > _BLOCK_COST:
            blocks.append([])
            wasted = 0
        blocks[-1].append(text)
    return blocks


def _plan(layout: Layout, heads: int, width: int, window: int | None) -> _Plan:
    shapes, biases, sources, real = [], [], [], []
    for texts in _group(layout.lengths, width if layout.device.type == "cpu" else 0):
        lengths = layout.lengths[texts, None, None]
        positions = np.arange(lengths.max())
        inside = np.broadcast_to(positions < lengths, (len(texts), heads, len(positions)))
        # Spare places repeat the closing token. No query reads them, and their own results are never picked.
        tokens = layout.starts[texts, None, None] + np.minimum(positions, lengths - 1)
        sources.append((tokens * heads + np.arange(heads)[:, None]).ravel())
        real.append(inside.ravel())
        visible = inside.reshape(-1, 1, len(positions))
        if window is not None and window < len(positions):
            visible = visible & (np.abs(positions[:, None] - positions) < window)
        biases.append(layout.tensor(np.where(visible, np.float32(0), np.float32(_MASKED))))
        shapes.append((len(texts) * heads, len(positions)))
    source, kept = np.concatenate(sources), np.flatnonzero(np.concatenate(real))
    places = np.empty_like(kept)
    places[source[kept]] = kept
    return _Plan(shapes, biases, layout.tensor(source), layout.tensor(places))


class _Rearrange(torch.autograd.Function):
    """Picks rows, and picks their gradients back, where autograd would add them up one row at a time."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor, picks: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows.index_select(0, picks)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None  # type: ignore[attr-defined]


def attend(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, window: int | None = None
) -> Tensor:
    """Scaled dot-product attention within each text. Takes and gives [tokens, heads, size].

    With `window`, a token sees only those that are fewer than `window` places away.
    """
    _, heads, size = query.shape
    plan = layout.plan(_plan, heads, heads * size, window)
    counts = [rows * length for rows, length in plan.shapes]
    parts = [
        _Rearrange.apply(x.reshape(-1, size), plan.sources, plan.places).split(counts) for x in (query, key, value)
    ]
    results = []
    for shape, bias, *block in zip(plan.shapes, plan.biases, *parts, strict=True):
        q, k, v = (x.view(*shape, size) for x in block)
        if kernels.is_plain_cpu(q):
            weights = torch.baddbmm(bias, q, k.transpose(1, 2), alpha=size**-0.5).softmax(-1)
            result = torch.bmm(kernels.dropout(weights, dropout), v)
        else:
            result = functional.scaled_dot_product_attention(q[None], k[None], v[None], bias[None].to(q.dtype), dropout)
        results.append(result.reshape(-1, size))
    return torch.cat(results).index_select(0, plan.places).view(-1, heads, size)


class SelfAttention(nn.Module):
    """torch's MultiheadAttention, with its initialisation, on packed tokens."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.project.weight)
        nn.init.zeros_(self.project.bias)
        nn.init.zeros_(self.out.bias)

    def forward(self, tokens: Tokens) -> Tensor:
        query, key, value = self.project(tokens.packed).unflatten(1, (3, self.heads, -1)).unbind(1)
        return self.out(attend(tokens.layout, query, key, value).flatten(1))
