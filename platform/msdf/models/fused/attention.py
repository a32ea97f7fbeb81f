"""Self-attention within each packed text, by FlashAttention's method in blocks that suit short texts.

It reads queries, keys and values from one tensor and writes their gradients to one, so one product serves all three.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from msdf.models.fused.dropout import dropout
from msdf.models.packing import Spans

LARGEST_HEAD = 64  # a larger one's blocks would not fit the shared memory of every card
_BLOCK = constexpr(64)


@triton.jit
def _cells(places: tensor, length: tensor, stride: tensor, SIZE: constexpr, PADDED: constexpr) -> tuple[tensor, tensor]:
    features = tl.arange(0, PADDED)[None, :]
    return places[:, None] * stride + features, (places[:, None] < length) & (features < SIZE)


@triton.jit
def _load(head: tensor, places: tensor, length: tensor, stride: tensor, SIZE: constexpr, PADDED: constexpr) -> tensor:
    offsets, real = _cells(places, length, stride, SIZE, PADDED)
    return tl.load(head + offsets, real, 0.0)


@triton.jit
def _store(head: tensor, places: tensor, length: tensor, stride: tensor, SIZE: constexpr, values: tensor) -> None:
    offsets, real = _cells(places, length, stride, SIZE, values.shape[1])
    tl.store(head + offsets, values, real)


@triton.jit
def _own_part(bounds: tensor, heads: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's text, as its start and length, its head, and where its block begins in the text."""
    text = tl.program_id(0) // heads
    start = tl.load(bounds + text)
    return start.to(tl.int64), tl.load(bounds + text + 1) - start, tl.program_id(0) % heads, tl.program_id(1) * _BLOCK


@triton.jit
def _forward(
    qkv: tensor,
    out: tensor,
    log_sums: tensor,
    bounds: tensor,
    seed: tensor,
    rate: tensor,
    heads: tensor,
    SIZE: constexpr,
    PADDED: constexpr,
) -> None:
    start, length, head, first = _own_part(bounds, heads)
    if first >= length:
        return
    width, queries = heads * SIZE, first + tl.arange(0, _BLOCK)
    qkv += start * 3 * width + head * SIZE
    rows = (start + queries) * heads + head
    query = _load(qkv, queries, length, 3 * width, SIZE, PADDED)
    top, total = tl.full([_BLOCK], float("-inf"), tl.float32), tl.zeros([_BLOCK], tl.float32)
    result = tl.zeros([_BLOCK, PADDED], tl.float32)
    for begin in range(0, length, _BLOCK):
        keys = begin + tl.arange(0, _BLOCK)
        key = _load(qkv + width, keys, length, 3 * width, SIZE, PADDED)
        value = _load(qkv + 2 * width, keys, length, 3 * width, SIZE, PADDED)
        scores = tl.where(keys[None, :] < length, tl.dot(query, tl.trans(key)) * SIZE**-0.5, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        kept = dropout(weights, seed, rate, rows[:, None], keys[None, :])
        result = tl.dot(kept.to(value.dtype), value, result * fade[:, None])
    _store(out + start * width + head * SIZE, queries, length, width, SIZE, result * (1 / total)[:, None])
    tl.store(log_sums + rows, top + tl.log(total), queries < length)


@triton.jit
def _backward(
    qkv: tensor,
    out: tensor,
    log_sums: tensor,
    d_out: tensor,
    d_qkv: tensor,
    bounds: tensor,
    seed: tensor,
    rate: tensor,
    heads: tensor,
    SIZE: constexpr,
    PADDED: constexpr,
) -> None:
    """Each program owns one block's gradients, so there are no atomic sums and a step repeats to the last digit."""
    start, length, head, first = _own_part(bounds, heads)
    if first >= length:
        return
    width, own, blocks = heads * SIZE, first + tl.arange(0, _BLOCK), tl.cdiv(length, _BLOCK)
    qkv += start * 3 * width + head * SIZE
    d_qkv += start * 3 * width + head * SIZE
    out += start * width + head * SIZE
    d_out += start * width + head * SIZE
    d_query = tl.zeros([_BLOCK, PADDED], tl.float32)
    d_key, d_value = tl.zeros_like(d_query), tl.zeros_like(d_query)
    # The other blocks' queries with its keys, its own with its own, then its queries with the other blocks' keys.
    for turn in range(1 - blocks, blocks):
        other = (first // _BLOCK + turn + blocks) % blocks * _BLOCK + tl.arange(0, _BLOCK)
        queries, keys = tl.where(turn < 0, other, own), tl.where(turn > 0, other, own)
        query = _load(qkv, queries, length, 3 * width, SIZE, PADDED)
        key = _load(qkv + width, keys, length, 3 * width, SIZE, PADDED)
        value = _load(qkv + 2 * width, keys, length, 3 * width, SIZE, PADDED)
        result = _load(out, queries, length, width, SIZE, PADDED)
        d_result = _load(d_out, queries, length, width, SIZE, PADDED)
        rows = (start + queries) * heads + head
        log_sum = tl.load(log_sums + rows, queries < length, float("inf"))
        scores = tl.dot(query, tl.trans(key)) * SIZE**-0.5
        weights = tl.where(keys[None, :] < length, tl.exp(scores - log_sum[:, None]), 0.0)
        kept = dropout(weights, seed, rate, rows[:, None], keys[None, :])
        along = tl.sum(result.to(tl.float32) * d_result.to(tl.float32), 1)
        d_scores = ((tl.dot(d_result, tl.trans(value)) * kept - weights * along[:, None]) * SIZE**-0.5).to(key.dtype)
        if turn >= 0:
            d_query = tl.dot(d_scores, key, d_query)
        if turn <= 0:
            d_key = tl.dot(tl.trans(d_scores), query, d_key)
            d_value = tl.dot(tl.trans(kept.to(key.dtype)), d_result, d_value)
    _store(d_qkv, own, length, 3 * width, SIZE, d_query)
    _store(d_qkv + width, own, length, 3 * width, SIZE, d_key)
    _store(d_qkv + 2 * width, own, length, 3 * width, SIZE, d_value)


class Attention(torch.autograd.Function):
    """[tokens, 3 * width] to [tokens, width]."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, spans: Spans, heads: int, seed: Tensor, rate: float) -> Tensor:
        out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        log_sums, size = qkv.new_empty(len(qkv), heads, dtype=torch.float32), out.shape[1] // heads
        ctx.grid = ((len(spans.bounds) - 1) * heads, triton.cdiv(spans.longest, _BLOCK.value))
        ctx.arguments = (spans.bounds, seed, float(rate), heads, size, max(triton.next_power_of_2(size), 16))
        _forward[ctx.grid](qkv, out, log_sums, *ctx.arguments, num_stages=1)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sums = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        _backward[ctx.grid](qkv, out, log_sums, grad.contiguous(), d_qkv, *ctx.arguments, num_stages=1)
        return d_qkv, None, None, None, None
