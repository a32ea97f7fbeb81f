"""A BERT layer of a twin, in eight kernels. Its weights' gradients are computed off the backward pass's path."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models.fused.attention import LARGEST_HEAD, Attention
from msdf.models.fused.norm import add_norm, add_norm_backward
from msdf.models.graphs import gradient_buffer, in_background
from msdf.models.packing import Spans


def _join(parameters: list[Tensor]) -> Tensor:
    joined = torch.cat([each.data for each in parameters])
    for parameter, part in zip(parameters, joined.chunk(len(parameters)), strict=True):
        parameter.data = part
    return joined


class _Dense:
    """Linear layers that read the same rows, as one product."""

    def __init__(self, *layers: nn.Linear) -> None:
        self.weights: list[Tensor] = [layer.weight for layer in layers]
        self.biases: list[Tensor] = [layer.bias for layer in layers]
        self.weight, self.bias = _join(self.weights), _join(self.biases)

    def __call__(self, rows: Tensor) -> Tensor:
        return _Linear.apply(self, rows, self.weights[0])

    def backward(self, grad: Tensor, rows: Tensor) -> Tensor:
        total = gradient_buffer(*self.weights).flatten(0, 1)
        in_background(lambda: torch.mm(grad.t(), rows, out_dtype=torch.float32, out=total))
        return grad @ self.weight


class _Linear(torch.autograd.Function):
    """`anchor` is a weight: autograd calls `backward` only if an input needs a gradient."""

    @staticmethod
    def forward(ctx: Any, dense: _Dense, rows: Tensor, anchor: Tensor) -> Tensor:
        ctx.dense = dense
        ctx.save_for_backward(rows)
        return functional.linear(rows, dense.weight, dense.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient_buffer(*ctx.dense.biases).flatten()
        in_background(lambda: torch.sum(grad, 0, dtype=torch.float32, out=total))
        return None, ctx.dense.backward(grad, *ctx.saved_tensors), None


class _Output:
    """Transformers' BertOutput: a linear layer, dropout, the residual sum and a norm."""

    def __init__(self, module: Any) -> None:
        self.dense, self.dropout, self.norm = _Dense(module.dense), module.dropout, module.LayerNorm.float()

    def __call__(self, rows: Tensor, residual: Tensor, seed: Tensor) -> Tensor:
        return _LinearAddNorm.apply(self, rows, residual, seed)


class _LinearAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: _Output, rows: Tensor, residual: Tensor, seed: Tensor) -> Tensor:
        branch = functional.linear(rows, output.dense.weight, output.dense.bias)
        result, saved = add_norm(branch, residual, output.norm, seed, _rate(output.dropout))
        ctx.output, ctx.saved = output, saved._replace(normalized=None)  # type: ignore[arg-type]
        ctx.save_for_backward(rows, saved.normalized)  # which autograd frees as soon as it can
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dense, norm, (rows, normalized) = ctx.output.dense, ctx.output.norm, ctx.saved_tensors
        saved = ctx.saved._replace(normalized=normalized)
        d_branch, d_residual, parts = add_norm_backward(grad.contiguous(), norm, saved)
        totals = gradient_buffer(*dense.biases, norm.weight, norm.bias)
        in_background(lambda: torch.sum(parts, 0, out=totals))
        return None, dense.backward(d_branch, rows), d_residual, None


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


class FusedLayer:
    """Takes the place of a BertLayer's `forward`. With `starts`, only those tokens go on after the attention."""

    def __init__(self, layer: Any, is_last: bool) -> None:
        attention, self.is_last = layer.attention.self, is_last
        self.heads, self.dropout = attention.num_attention_heads, attention.dropout
        self.qkv, self.widen = _Dense(attention.query, attention.key, attention.value), _Dense(layer.intermediate.dense)
        self.after_attention, self.narrow = _Output(layer.attention.output), _Output(layer.output)

    @staticmethod
    def fits(config: Any) -> bool:
        return config.hidden_act == "gelu" and config.hidden_size <= LARGEST_HEAD * config.num_attention_heads

    def __call__(self, hidden: Tensor, *_: Any, layout: Spans, starts: Tensor | None, **__: Any) -> Tensor:
        rows, seeds = (
            hidden.squeeze(0),
            hidden.new_empty(3, 2, dtype=torch.int64),
        )  # in rows of 16 bytes, as Triton likes
        if self.dropout.training:
            seeds.random_()
        attended = Attention.apply(self.qkv(rows), layout, self.heads, seeds[0], _rate(self.dropout))
        if self.is_last and starts is not None:
            attended, rows = attended.index_select(0, starts), rows.index_select(0, starts)
        rows = self.after_attention(attended, rows, seeds[1])
        return self.narrow(functional.gelu(self.widen(rows)), rows, seeds[2])[None]
