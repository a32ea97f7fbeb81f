"""The Triton kernels against torch in float64. With a GPU they run in bf16, and without one in Triton's interpreter."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

pytest.importorskip("triton")

from benchmarks.gpu.agreement import distance
from benchmarks.gpu.cases import DEVICE
from msdf.models.fused import gru, layer
from msdf.models.fused.attention import Attention
from msdf.models.fused.norm import add_norm, add_norm_backward
from msdf.models.graphs import gradient_buffer
from msdf.models.packing import Layout
from msdf.models.recurrent import _project
from msdf.training.fused_adamw import FusedAdamW

ON_GPU = DEVICE.type == "cuda"
DTYPE, TOLERANCE = (torch.bfloat16, 0.015) if ON_GPU else (torch.float32, 1e-5)
SEED = torch.tensor([7], device=DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape, device=DEVICE).to(DTYPE)


def assert_near(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.shape == other.shape and distance([mine.detach()], [other.detach()]) < TOLERANCE


def with_gradients(result, sources, upstream):
    return [result, *torch.autograd.grad(result, sources, upstream.to(result.dtype))]


@pytest.mark.parametrize("size", [8, 24, 64])
def test_attention_is_torchs_on_each_text(size):
    lengths = [1, 64, 9, 65, 150]
    qkv, upstream = random(sum(lengths), 6 * size).requires_grad_(), random(sum(lengths), 2 * size)
    ours = Attention.apply(qkv, Layout(np.array(lengths), DEVICE).spans, 2, SEED, 0.0)
    texts = (text.unflatten(1, (3, 2, size)).permute(1, 2, 0, 3) for text in qkv.double().split(lengths))
    theirs = torch.cat([functional.scaled_dot_product_attention(*text).transpose(0, 1).flatten(1) for text in texts])
    assert_near(with_gradients(ours, qkv, upstream), with_gradients(theirs, qkv, upstream))


def test_attention_drops_the_same_weights_both_ways():
    length, spans = 100, Layout(np.array([100]), DEVICE).spans
    # With no scores, and the columns of the identity as values, the result shows the mask.
    columns = torch.eye(length, 128, device=DEVICE, dtype=DTYPE).split(64, 1)
    shown = [Attention.apply(functional.pad(each, (128, 0)), spans, 1, SEED, 0.25) for each in columns]
    kept = torch.cat(shown, 1)[:, :length] > 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    qkv, upstream = random(length, 192).requires_grad_(), random(length, 64)
    query, key, value = qkv.double().chunk(3, 1)
    theirs = ((query @ key.T / 8).softmax(1) * kept / 0.75) @ value
    ours = Attention.apply(qkv, spans, 1, SEED, 0.25)
    assert_near(with_gradients(ours, qkv, upstream), with_gradients(theirs, qkv, upstream))


def norm_mask(shape, seed, rate):
    norm, ones = torch.nn.LayerNorm(shape[1], device=DEVICE), torch.ones(shape, device=DEVICE, dtype=DTYPE)
    return add_norm(ones, ones * 0, norm, seed, rate)[0] > -0.01


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("shape", [(13, 40), (17, 768)], ids=str)
def test_the_norm_is_torchs(shape, rate):
    norm = torch.nn.LayerNorm(shape[1], device=DEVICE)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    branch, residual, upstream = random(3, *shape)
    result, saved = add_norm(branch.clone(), residual, norm, SEED, rate)
    d_branch, d_residual, parts = add_norm_backward(upstream, norm, saved)
    plain = copy.deepcopy(norm).double()
    sources = [each.double().requires_grad_() for each in (branch, residual, 0 * branch[0])]
    theirs = plain((sources[0] + sources[2]) * norm_mask(shape, SEED, rate) / (1 - rate) + sources[1])
    expected = with_gradients(theirs, [*sources, *plain.parameters()], upstream)
    assert_near([result, d_branch, d_residual, *parts.sum(0)], expected)


def test_masks_have_their_rate_and_no_pattern():
    first, second = (norm_mask((64, 1024), SEED + more, 0.1).double() for more in (0, 1))
    assert first.mean().item() == pytest.approx(0.9, abs=0.005)
    for other in (second, second.roll(1, 0), second.roll(-1, 0), first.roll(1, 0), first.roll(1, 1), first.roll(2, 1)):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.015


@pytest.mark.parametrize(("size", "texts"), [(20, 3), (144, 40), *[(384, 200), (512, 64), (3, 1)] * ON_GPU])
def test_the_gru_is_torchs_on_each_text(size, texts, monkeypatch):
    if not ON_GPU:  # the interpreter runs one program at a time, so a team must be one program
        monkeypatch.setattr(gru, "_UNITS", 2 ** size.bit_length())
        monkeypatch.setattr(gru, "most_teams", lambda *_: 1)
    lengths = np.random.default_rng(0).integers(1, 100 if ON_GPU else 6, texts)
    sides = torch.nn.ModuleList(torch.nn.GRU(10, size, device=DEVICE) for _ in range(2))
    rows, upstream = random(lengths.sum(), 10).float().requires_grad_(), random(lengths.sum(), 2 * size)
    given, weight, bias = _project(rows, *sides)
    ours = gru.Scan.apply(given.to(DTYPE), weight, bias, Layout(lengths, DEVICE).spans.bounds)
    ahead, behind = plain = copy.deepcopy(sides).double()
    parts = rows.double().split(lengths.tolist())
    theirs = torch.cat([torch.cat([ahead(text)[0], behind(text.flip(0))[0].flip(0)], 1) for text in parts])
    assert_near(
        with_gradients(ours, [rows, *sides.parameters()], upstream),
        with_gradients(theirs, [rows, *plain.parameters()], upstream),
    )


@pytest.mark.parametrize("firsts_only", [False, True])
def test_the_layer_is_transformers(firsts_only, monkeypatch):
    monkeypatch.setattr(layer, "in_background", lambda work: work())
    if not ON_GPU:
        monkeypatch.setattr(torch, "mm", lambda left, right, out_dtype, out: out.copy_(left @ right))
    config = transformers.BertConfig(hidden_size=32, num_attention_heads=2, intermediate_size=48, num_hidden_layers=1)
    module = transformers.BertModel(config).encoder.layer[0].to(DEVICE, DTYPE).eval()
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    plain, layout = copy.deepcopy(module).double(), Layout(np.array([5, 70, 2]), DEVICE)
    rows, starts = random(77, 32).requires_grad_(), layout.tensor(layout.starts) if firsts_only else None
    ours = layer.FusedLayer(module, is_last=True)(rows[None], layout=layout.spans, starts=starts)[0]
    theirs = torch.cat([plain(text[None])[0] for text in rows.double().split([5, 70, 2])])
    theirs, upstream = theirs[starts] if firsts_only else theirs, random(*ours.shape)
    found = with_gradients(ours, rows, upstream) + [gradient_buffer(each)[0] for each in module.parameters()]
    expected = with_gradients(theirs, [rows, *plain.parameters()], upstream)
    del found[5], expected[5]  # a key's bias has no gradient but rounding
    assert max(distance([a.detach()], [b.detach()]) for a, b in zip(found, expected, strict=True)) < 3 * TOLERANCE


@pytest.mark.parametrize("clip", [None, 0.5])
def test_adamw_is_torchs_and_each_goes_on_from_the_others_state(clip):
    def make(kind, parameters):
        return kind([{"params": parameters[:2], "lr": 0.1}, {"params": parameters[2:], "weight_decay": 0.5}])

    first = [torch.nn.Parameter(torch.randn(shape, device=DEVICE)) for shape in [(), (3, 3000), (4096,), (5,)]]
    second, sides = copy.deepcopy(first), [FusedAdamW, torch.optim.AdamW]
    optimizers = list(map(make, sides, (first, second)))
    for step in range(6):
        if step == 3:
            states = [copy.deepcopy(each.state_dict()) for each in reversed(optimizers)]
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        for number, (ours, theirs) in enumerate(zip(first, second, strict=True)):
            unused = (number, step) in ((3, 0), (1, 4))
            ours.grad = None if unused else torch.randn(ours.numel() + 1, device=DEVICE)[1:].view_as(ours)
            theirs.grad = None if unused else ours.grad.clone()
        optimizers[0].clip_and_step(clip)
        torch.nn.utils.clip_grad_norm_(second, clip or np.inf)
        optimizers[1].step()
        torch.testing.assert_close(first, second)
