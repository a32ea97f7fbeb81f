"""The two papers' heads against their equations, written out for one text at a time."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from msdf.models.heads.baselines import AttentionPool
from msdf.models.heads.msdf import Afm, Msdf
from msdf.models.heads.options import AttentionPoolOptions, MsdfOptions
from msdf.models.packing import Layout, Tokens

WIDTH, LENGTHS = 32, [5, 2, 11]


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return Tokens(torch.randn(sum(LENGTHS), WIDTH), Layout(np.array(LENGTHS), torch.device("cpu")))


def vcdm(branch, c, options):
    if options.afm != "none":
        afm, epsilon = branch.afm, branch.afm.log_epsilon.exp()
        e = afm.alpha * (torch.sqrt(c**2 + epsilon) if options.afm == "l2" else c.abs())
        n = afm.gamma / torch.sqrt((e**2 if options.afm == "l2" else e.abs()).mean() + epsilon)
        c = c * (1 + torch.tanh(afm.act(e * n) + afm.beta))
    maps = branch.conv(branch.region(torch.stack([c, c, c])[None]).relu()).relu()
    return branch.classify(maps.amax((1, 2))[: options.kept_features])


def bmha(branch, rest, options):
    attention, gru = nn.MultiheadAttention(WIDTH, options.num_heads), nn.GRU(WIDTH // 2, WIDTH // 2, bidirectional=True)
    for ours, theirs in ((branch.attention, attention), (branch.gru, gru)):
        for source, target in zip(ours.parameters(), theirs.parameters(), strict=True):
            target.data.copy_(source)
    return branch.classify(gru(branch.narrow(attention(rest, rest, rest)[0]))[1].flatten())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"afm": "l1", "kept_features": 33, "fusion_init": 0.2},
        {"afm": "none", "fusion": "fixed"},
        {"fusion": "sum"},
        {"branches": "vcdm"},
        {"branches": "bmha"},
    ],
    ids=str,
)
def test_msdf(tokens, settings):
    options = MsdfOptions(num_heads=4, **settings)
    head = Msdf(WIDTH, 3, options).eval()
    for name, parameter in head.named_parameters():
        if "afm" in name:
            parameter.data.normal_()  # away from the identity, with some alphas negative
    w = {"both": options.fusion_init, "vcdm": 1, "bmha": 0}[options.branches]
    weights = (1, 1) if options.fusion == "sum" else (w, 1 - w)
    expected = [
        (weights[0] and weights[0] * vcdm(head.vcdm, text[0], options))
        + (weights[1] and weights[1] * bmha(head.bmha, text[1:], options))
        for text in tokens.packed.split(LENGTHS)
    ]
    torch.testing.assert_close(head(tokens), torch.stack(expected), atol=1e-5, rtol=1e-4)
    learned = {name.split(".")[0] for name, parameter in head.named_parameters() if parameter.requires_grad}
    fused = {"fusion_logit"} if (options.branches, options.fusion) == ("both", "learned") else set()
    assert learned == ({"vcdm", "bmha"} if options.branches == "both" else {options.branches}) | fused


def test_the_gate_starts_as_the_identity_and_reports_its_shift(tokens):
    afm = Afm(WIDTH, "l2")
    assert torch.equal(afm(tokens.first), tokens.first)
    head = Msdf(WIDTH, 3, MsdfOptions()).eval()
    head.vcdm.afm.beta.data.fill_(0.5)
    head(tokens)
    assert head.signals() == pytest.approx({"fusion_weight": 0.6, "gate_shift": math.tanh(0.5)})


@pytest.mark.parametrize("pool_over", ["tokens", "attended"])
def test_attention_pool(tokens, pool_over):
    head = AttentionPool(WIDTH, 3, AttentionPoolOptions(hidden_dim=8, alpha=0.3, pool_over=pool_over)).eval()
    expected = []
    for text in tokens.packed.split(LENGTHS):
        h = head.project(text)
        a = torch.softmax(head.query(h) @ head.key(h).T / math.sqrt(8), 1)
        pooled = h if pool_over == "tokens" else a @ head.value(h)
        expected.append(head.classify(0.3 * pooled.mean(0) + 0.7 * a.mean(0) @ pooled))
    torch.testing.assert_close(head(tokens), torch.stack(expected))
