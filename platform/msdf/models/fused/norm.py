"""Dropout, the residual sum and LayerNorm in one pass over the rows, computed in float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language import constexpr, tensor

from msdf.models.fused.dropout import dropout

_ROWS = constexpr(8)  # for each program of the backward pass


@triton.jit
def _forward(
    branch: tensor,
    residual: tensor,
    weight: tensor,
    bias: tensor,
    epsilon: tensor,
    out: tensor,
    scales: tensor,
    seed: tensor,
    rate: tensor,
    width: tensor,
    PADDED: constexpr,
) -> None:
    """Leaves the normalized rows in `branch`."""
    row, columns = tl.program_id(0), tl.arange(0, PADDED)
    cells, real = row.to(tl.int64) * width + columns, columns < width
    values = dropout(tl.load(branch + cells, real, 0.0).to(tl.float32), seed, rate, row, columns)
    values += tl.load(residual + cells, real, 0.0)
    values = tl.where(real, values - tl.sum(values) / width, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(scales + row, scale)
    tl.store(branch + cells, values * scale, real)
    tl.store(out + cells, values * scale * tl.load(weight + columns, real) + tl.load(bias + columns, real), real)


@triton.jit(do_not_specialize=["count"])
def _backward(
    d_out: tensor,
    weight: tensor,
    d_branch: tensor,
    d_residual: tensor,
    sums: tensor,
    count: tensor,
    normalized: tensor,
    scales: tensor,
    seed: tensor,
    rate: tensor,
    width: tensor,
    PADDED: constexpr,
) -> None:
    rows, columns = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    cells, real = rows.to(tl.int64) * width + columns, (rows < count) & (columns < width)
    grad = tl.load(d_out + cells, real, 0.0).to(tl.float32)
    values = tl.load(normalized + cells, real, 0.0).to(tl.float32)
    d_values = grad * tl.load(weight + columns, columns < width, 0.0)
    lost = tl.sum(d_values, 1, keep_dims=True) + values * tl.sum(d_values * values, 1, keep_dims=True)
    d_sum = (d_values - lost * (1 / width)) * tl.load(scales + rows, rows < count, 0.0)
    d_kept = dropout(d_sum, seed, rate, rows, columns)
    tl.store(d_residual + cells, d_sum, real)
    tl.store(d_branch + cells, d_kept, real)
    sums += tl.program_id(0).to(tl.int64) * 3 * width + columns
    tl.store(sums, tl.sum(d_kept, 0, keep_dims=True), columns < width)
    tl.store(sums + width, tl.sum(grad * values, 0, keep_dims=True), columns < width)
    tl.store(sums + 2 * width, tl.sum(grad, 0, keep_dims=True), columns < width)


class Saved(NamedTuple):
    normalized: Tensor
    scales: Tensor
    seed: Tensor
    rate: float
    width: int
    padded: int


def add_norm(branch: Tensor, residual: Tensor, norm: nn.LayerNorm, seed: Tensor, rate: float) -> tuple[Tensor, Saved]:
    """`norm(dropout(branch) + residual)`. Overwrites `branch`."""
    out, (count, width) = torch.empty_like(branch), branch.shape
    scales = branch.new_empty(count, dtype=torch.float32)
    saved = Saved(branch, scales, seed, float(rate), width, triton.next_power_of_2(width))
    _forward[count,](branch, residual, norm.weight, norm.bias, norm.eps, out, *saved[1:])
    return out, saved


def add_norm_backward(grad: Tensor, norm: nn.LayerNorm, saved: Saved) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `branch` and `residual`, then [parts, 3, width].

    The parts add up to the gradients of a bias in `branch`, of the norm's weight and of its bias.
    """
    d_branch, d_residual, parts = torch.empty_like(grad), torch.empty_like(grad), triton.cdiv(len(grad), _ROWS.value)
    sums = grad.new_empty(parts, 3, saved.width, dtype=torch.float32)
    _backward[parts,](grad, norm.weight, d_branch, d_residual, sums, len(grad), *saved, num_warps=8)
    return d_branch, d_residual, sums
