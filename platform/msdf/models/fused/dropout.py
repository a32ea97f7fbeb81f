"""Dropout inside a kernel. The mask is a hash of a seed and the place, so a backward pass makes it again."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def _mix(bits: tensor) -> tensor:
    """MurmurHash3's finalizer. Philox takes ten times the instructions, more than the rest of these kernels."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def dropout(values: tensor, seed: tensor, rate: tensor, rows: tensor, columns: tensor) -> tensor:
    """`rows` and `columns` broadcast to the shape of `values`, and number its places."""
    if rate > 0:
        row_seeds = _mix(_mix(rows.to(tl.uint32)) + tl.load(seed).to(tl.uint32))
        draws = _mix(row_seeds + columns.to(tl.uint32) * 0x9E3779B9) >> 8
        values = tl.where(draws >= tl.cast(rate * 2.0**24, tl.uint32), values * (1 / (1 - rate)), 0.0)
    return values
