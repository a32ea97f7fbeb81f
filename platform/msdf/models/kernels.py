"""Faster CPU forms of a few torch operations. They leave other devices to torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_BF16 = _HAS_AVX512 and torch.cpu._is_avx512_bf16_supported()
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
# torch's float32 products go to MKL. That is the faster on Intel's processors, but keeps to AVX2 on AMD's.
_ONEDNN = _HAS_BF16 or (_HAS_AVX512 and not _IS_INTEL)
_ONEDNN_MIN_PRODUCTS = 8_000_000  # below this, setting the kernel up costs more than it saves
_ONEDNN_MIN_WEIGHTS = 100_000
_MASK_LEVELS = 2**16


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _OnednnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _times_transposed(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _times_transposed(grad, weight.t()) if wants_rows else None,
            weight_gradient(grad, rows) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


class _Bf16Linear(torch.autograd.Function):
    """Only the products are in bf16. Under autocast, the CPU's other bf16 kernels lose more than these gain."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, weight = rows.bfloat16(), weight.bfloat16()
        ctx.save_for_backward(rows, weight)
        return _times_transposed(rows, weight, bias).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), short = ctx.saved_tensors, grad.bfloat16().contiguous()
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            (short @ weight).float() if wants_rows else None,
            (short.t() @ rows).float() if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


def _transposed(matrix: Tensor) -> Tensor:
    """A contiguous copy. Shuffling channels is the same rearrangement, and torch does it four times as fast."""
    channels = matrix.as_strided((1, matrix.numel(), 1, 1), (matrix.numel(), 1, matrix.numel(), matrix.numel()))
    return torch.channel_shuffle(channels, len(matrix)).view(-1, len(matrix))


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """`grad.T @ rows`."""
    if not _worth_onednn(grad, rows.shape[1]):
        return grad.t() @ rows
    spare = spare_rows(len(rows))
    grad, rows = (functional.pad(x, (0, 0, 0, spare)) if spare else x.contiguous() for x in (grad, rows))
    # oneDNN reads its right factor in either order, but across rows only while they fit the cache.
    return _times_transposed(_transposed(grad), _transposed(rows) if rows.numel() > 2**20 else rows.t())


def product_with_each(weights: Tensor) -> Callable[[np.ndarray], np.ndarray]:
    """For many products of a few rows with the same weights: [rows, n, in] to [rows, n, out], given [n, out, in]."""
    if not _ONEDNN or weights[0].numel() < _ONEDNN_MIN_WEIGHTS:
        transposed = weights.mT.contiguous()
        return lambda rows: torch.bmm(torch.from_numpy(rows.swapaxes(0, 1)), transposed).numpy().swapaxes(0, 1)
    ready = [torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32) for weight in weights]
    return lambda rows: torch.stack(list(map(_times_transposed, torch.from_numpy(rows).unbind(1), ready)), 1).numpy()


def _worth_onednn(values: Tensor, outputs: int) -> bool:
    return _ONEDNN and is_plain_cpu(values) and values.numel() * outputs >= _ONEDNN_MIN_PRODUCTS


def is_plain_cpu(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None, may_round: bool = False) -> Tensor:
    if not _worth_onednn(values, len(weight)):
        return functional.linear(values, weight, bias)
    rows = values.reshape(-1, values.shape[-1]).contiguous()
    product = _Bf16Linear if may_round and _HAS_BF16 and weight.numel() >= _ONEDNN_MIN_WEIGHTS else _OnednnLinear
    if spare := spare_rows(len(rows)):
        result = product.apply(functional.pad(rows, (0, 0, 0, spare)), weight, bias)[:-spare]
    else:
        result = product.apply(rows, weight, bias)
    return result.view(*values.shape[:-1], -1)


def spare_rows(count: int) -> int:
    """Rows to add, 2% on average, so that few shapes occur: oneDNN spends milliseconds compiling each."""
    return -count % 2 ** max(count.bit_length() - 5, 0)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Dropout that draws 16 bits for each element, four to a random word, where torch draws a whole word."""
    if rate == 0 or not is_plain_cpu(values):
        return functional.dropout(values, rate)
    words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: values.numel()].view(values.shape)
    dropped = min(round(rate * _MASK_LEVELS), _MASK_LEVELS - 1)
    keep = draws.float().ge_(dropped - _MASK_LEVELS // 2)
    return values * keep.mul_(_MASK_LEVELS / (_MASK_LEVELS - dropped))


class _Linear(nn.Linear):
    trains_in_bf16 = False

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.trains_in_bf16 and self.training)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def use_fast_kernels(model: nn.Module) -> None:
    faster: dict[type, type] = {nn.Linear: _Linear, nn.Dropout: _Dropout}
    for module in model.modules():
        module.__class__ = faster.get(type(module), type(module))


def train_in_bf16(model: nn.Module) -> None:
    """Its large products, on a CPU that has bf16. Evaluation stays in float32, so scores are the saved model's."""
    for module in model.modules():
        if isinstance(module, _Linear):
            module.trains_in_bf16 = True
