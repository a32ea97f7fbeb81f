"""Packed operations against torch's own modules, text by text."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from msdf.models import kernels
from msdf.models.attention import SelfAttention, attend
from msdf.models.packing import Layout, Tokens
from msdf.models.recurrent import Bidirectional


def random_tokens(seed, width=16, dtype=torch.float32):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, [2, 6, 300][seed % 3], random.integers(1, 12))
    torch.manual_seed(seed)
    values = torch.randn(int(lengths.sum()), width, dtype=dtype, requires_grad=True)
    return Tokens(values, Layout(lengths, torch.device("cpu"))), values.split(lengths.tolist())


def assert_same(ours, our_inputs, theirs, their_inputs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    direction = torch.randn_like(ours)
    gradients = [torch.autograd.grad(*side, direction) for side in ((ours, our_inputs), (theirs, their_inputs))]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


# float64 takes the branch that other devices take.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("seed", range(6))
def test_bidirectional(seed, cell, dtype):
    tokens, texts = random_tokens(seed, dtype=dtype)
    ours, theirs = Bidirectional(cell, 16, 5).to(dtype), cell(16, 5, bidirectional=True).to(dtype)
    for source, target in zip(ours.parameters(), theirs.parameters(), strict=True):
        target.data.copy_(source)
    runs = [theirs(text) for text in texts]
    finals = torch.stack([(final[0] if cell is nn.LSTM else final).flatten() for _, final in runs])
    torch.testing.assert_close(ours.final_states(tokens), finals, atol=1e-5, rtol=1e-4)
    expected = torch.cat([states for states, _ in runs])
    assert_same(
        ours(tokens).packed, [tokens.packed, *ours.parameters()], expected, [tokens.packed, *theirs.parameters()]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(6))
def test_self_attention(seed, dtype):
    tokens, texts = random_tokens(seed, dtype=dtype)
    ours, theirs = SelfAttention(16, 4).to(dtype), nn.MultiheadAttention(16, 4).to(dtype)
    for source, target in zip(ours.parameters(), theirs.parameters(), strict=True):
        target.data.copy_(source)
    expected = torch.cat([theirs(text, text, text)[0] for text in texts])
    assert_same(ours(tokens), [tokens.packed, *ours.parameters()], expected, [tokens.packed, *theirs.parameters()])


@pytest.mark.parametrize("seed", range(3))
def test_windows_make_a_convolution(seed):
    tokens, texts = random_tokens(seed)
    convolution = nn.Conv1d(16, 4, 3, padding=1)
    ours = nn.functional.linear(tokens.windows(1, 1).flatten(1), convolution.weight.mT.flatten(1), convolution.bias)
    assert_same(ours, [tokens.packed], torch.cat([convolution(text.T).T for text in texts]), [tokens.packed])


@pytest.mark.parametrize("shape", [(1024, 96, 200), (1001, 200, 96)])
@pytest.mark.parametrize("with_bias", [True, False])
def test_linear(monkeypatch, shape, with_bias):
    monkeypatch.setattr(kernels, "_ONEDNN", torch.backends.mkldnn.is_available())
    rows, narrow, wide = shape
    layer, values = nn.Linear(narrow, wide, with_bias), torch.randn(1, rows, narrow, requires_grad=True)
    inputs = [values, *layer.parameters()]
    assert_same(kernels.linear(values, layer.weight, layer.bias), inputs, layer(values), inputs)


@pytest.mark.skipif(not kernels._HAS_BF16, reason="needs a CPU with bf16")
def test_large_products_are_rounded_to_bf16_in_training_only():
    plain, values = nn.Linear(400, 300), torch.randn(101, 400, requires_grad=True)
    kernels.use_fast_kernels(layer := copy.deepcopy(plain))
    kernels.train_in_bf16(layer)
    direction = torch.randn(101, 300)
    ours, theirs = (
        [result := side(values), *torch.autograd.grad(result, [values, side.weight], direction)]
        for side in (layer, plain)
    )
    assert all(1e-4 < (a - b).norm() / b.norm() < 5e-3 for a, b in zip(ours, theirs, strict=True))
    torch.testing.assert_close(layer.eval()(values), theirs[0])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_dropout_drops_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    result = kernels.dropout(torch.ones(100_001, 4), rate)
    assert (result == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=4 * (rate * (1 - rate) / 1e5) ** 0.5)
    assert result.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_gru_on_onednn(monkeypatch, seed):
    monkeypatch.setattr(kernels, "_ONEDNN", torch.backends.mkldnn.is_available())
    tokens, _ = random_tokens(seed)
    layer, doubles = Bidirectional(nn.GRU, 16, 192), tokens.packed.detach().double().requires_grad_()
    plain = copy.deepcopy(layer).double()
    ours, theirs = layer(tokens).packed, plain(tokens.like(doubles)).packed
    direction = torch.randn_like(ours)
    gradients = torch.autograd.grad(ours, [tokens.packed, *layer.parameters()], direction)
    expected = torch.autograd.grad(theirs, [doubles, *plain.parameters()], direction.double())
    torch.testing.assert_close([ours, *gradients], [theirs, *expected], atol=3e-4, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("shape", [(1, 4000, 2100), (3001, 1, 3000), (1100, 8, 1000), (1001, 200, 96)])
def test_weight_gradient(monkeypatch, shape):
    monkeypatch.setattr(kernels, "_ONEDNN", torch.backends.mkldnn.is_available())
    grad, rows = (torch.randn(shape[0], 2, width)[:, 0] for width in shape[1:])
    torch.testing.assert_close(kernels.weight_gradient(grad, rows), grad.T @ rows, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", [1, 2, 4, 5])
def test_attention_with_dropout_has_the_gradient_of_what_it_computed(seed):
    tokens, _ = random_tokens(seed, width=48)

    def attended(values):
        torch.manual_seed(0)
        return attend(tokens.layout, *values.view(-1, 3, 2, 8).unbind(1), dropout=0.4)

    result, step = attended(tokens.packed), 0.01 * torch.randn_like(tokens.packed)
    direction = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, tokens.packed, direction, retain_graph=True)
    assert torch.equal(torch.autograd.grad(result, tokens.packed, direction)[0], gradient)
    for part in torch.eye(3).repeat_interleave(16, 1):  # the queries, the keys, the values
        change = attended(tokens.packed + part * step) - attended(tokens.packed - part * step)
        expected = (change * direction).sum().item() / 2
        assert (gradient * part * step).sum().item() == pytest.approx(expected, rel=0.01, abs=2e-4)
