"""Self-attention over packed tokens: texts of like length are attended together as one dense block."""

from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models import kernels
from msdf.models.packing import Layout, Spans, Tokens
from msdf.models.precision import is_bf16_on_gpu

# On a CPU, starting another block costs about as much as this many attention cells times the model's width.
_BLOCK_COST = 500_000
_MASKED = -3e4  # within fp16's range


@dataclass(frozen=True)
class _Plan:
    shapes: list[tuple[int, int]]  # each block's (texts * heads, length)
    biases: list[Tensor]
    sources: Tensor  # for each row of the blocks, its row among [tokens * heads]
    places: Tensor  # the reverse, for real tokens
    spare: Tensor  # the blocks' rows that hold no real token

    def split(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def gather(self, rows: Tensor) -> list[Tensor]:
        return self.split(rows.index_select(0, self.sources))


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
    return _Plan(shapes, biases, *map(layout.tensor, (source, places, np.flatnonzero(~np.concatenate(real)))))


class _OnCpu(torch.autograd.Function):
    """Every block's products go straight to their place, where autograd would join and copy them. Takes rows."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, dropout: float, *rows: Tensor) -> Tensor:
        ctx.plan, ctx.scale, saved = plan, rows[0].shape[1] ** -0.5, []
        result = rows[0].new_empty(len(plan.sources), rows[0].shape[1])
        for bias, q, k, v, out in zip(plan.biases, *map(plan.gather, rows), plan.split(result), strict=True):
            weights = torch.baddbmm(bias, q, k.mT, alpha=ctx.scale).softmax(-1)
            kept = kernels.dropout(weights, dropout)
            torch.bmm(kept, v, out=out)
            saved += [q, k, v, weights, kept]
        ctx.save_for_backward(*saved)
        return result.index_select(0, plan.places)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved = ctx.plan, iter(ctx.saved_tensors)
        spread = grad.index_select(0, plan.sources).index_fill_(0, plan.spare, 0)
        grads = grad.new_empty(3, *spread.shape)
        for d_out, d_q, d_k, d_v in zip(plan.split(spread), *map(plan.split, grads), strict=True):
            q, k, v, weights, kept = islice(saved, 5)
            torch.bmm(kept.mT, d_out, out=d_v)
            d_scores = torch.bmm(d_out, v.mT).mul_(kept)
            d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
            d_q.baddbmm_(d_scores, k, beta=0, alpha=ctx.scale)
            d_k.baddbmm_(d_scores.mT, q, beta=0, alpha=ctx.scale)
        return None, None, *(each.index_select(0, plan.places) for each in grads)


@cache
def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_fits(device: torch.device, head_size: int) -> bool:
    """Whether FlashAttention can take heads of this size here, under the autocast in force."""
    return is_bf16_on_gpu(device) and head_size % 8 == 0 and head_size <= 128 and _has_flash(device)


def flash_attend(
    spans: Spans, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, window: int | None = None
) -> Tensor:
    """`attend` in one kernel. torch's public form of it, `varlen_attn`, has no dropout."""
    (bounds, longest), reach = spans, None if window is None else window - 1
    return torch.ops.aten._flash_attention_forward(
        *(x.bfloat16() for x in (query, key, value)),
        *(bounds, bounds, longest, longest, dropout, False, False),
        window_size_left=reach,
        window_size_right=reach,
    )[0]


def attend(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, window: int | None = None
) -> Tensor:
    """Scaled dot-product attention within each text. Takes and gives [tokens, heads, size].

    With `window`, a token sees only those that are fewer than `window` places away.
    """
    _, heads, size = query.shape
    plan = layout.plan(_plan, heads, heads * size, window)
    rows = [x.reshape(-1, size) for x in (query, key, value)]
    if kernels.is_plain_cpu(query):
        return _OnCpu.apply(plan, dropout, *rows).view(-1, heads, size)
    results = [
        functional.scaled_dot_product_attention(q[None], k[None], v[None], bias[None].to(q.dtype), dropout)
        for bias, q, k, v in zip(plan.biases, *map(plan.gather, rows), strict=True)
    ]
    return torch.cat([each.reshape(-1, size) for each in results]).index_select(0, plan.places).view(-1, heads, size)


class SelfAttention(nn.Module):
    """torch's MultiheadAttention, with its initialisation, on packed tokens."""

    flash = False  # where it fits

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
        if self.flash and flash_fits(query.device, query.shape[2]):
            return self.out(flash_attend(tokens.layout.spans, query, key, value).flatten(1))
        return self.out(attend(tokens.layout, query, key, value).flatten(1))
