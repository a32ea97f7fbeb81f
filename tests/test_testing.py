"""The contract holds for every built-in head, and catches heads that break it."""

import pytest

from msdf.errors import UserError
from msdf.models.heads.options import BUILT_IN, ScratchOptions
from msdf.testing import BrokenContract, check_head
from tests.support.encoders import FAMILIES

FROM_SCRATCH = [arch for arch, (options, _) in BUILT_IN.items() if issubclass(options, ScratchOptions)]
SMALL = {"hidden_dim": 16, "filters": 8, "conv_channels": 16, "embedding_dim": 16}


def small(arch):
    return {key: value for key, value in SMALL.items() if key in BUILT_IN[arch][0].model_fields}


@pytest.mark.parametrize(
    ("arch", "family"),
    [
        pytest.param(arch, family, marks=() if arch == "msdf" or family == "bert" else pytest.mark.slow)
        for arch in BUILT_IN
        for family in FAMILIES
        if arch not in FROM_SCRATCH
    ],
)
def test_each_head_on_each_family(arch, family, encoder_of):
    check_head(arch, encoder=encoder_of(family), **small(arch))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        *((arch, {}) for arch in FROM_SCRATCH),  # which take nothing from an encoder but its tokenizer
        ("msdf", {"afm": "l1", "fusion": "fixed", "kept_features": 33, "layers": "concat_last_four"}),
        ("msdf", {"branches": "vcdm", "afm": "none", "layers": "second_to_last"}),
        ("msdf", {"branches": "bmha"}),
        ("msdf", {"fusion": "sum", "layers": "sum_all"}),
        ("attention_pool", {"pool_over": "attended", "layers": "sum_last_four"}),
    ],
)
def test_other_heads_and_options(arch, options):
    check_head(arch, **options)


HEAD = """
import torch
from torch import nn
import msdf

class Broken(msdf.Head):
    def __init__(self, width, classes, options):
        super().__init__(width, classes, options)
        self.out = nn.Linear(width, classes)
        {setup}

    def forward(self, tokens):
        return {forward}
"""
SOUND = "self.out(tokens.mean())"


@pytest.mark.parametrize(
    ("setup", "forward", "fault"),
    [
        ("", "self.out(tokens.padded.mean(1))", "depend on padding"),
        ("", "self.out(tokens.first + tokens.padded[:, -1])", "depend on padding"),
        (
            "self.gate = nn.Parameter(torch.zeros(1))",
            "self.out(tokens.first + self.gate * 0.05 * tokens.padded.mean(1))",
            "depend on padding",
        ),
        ("self.rnn = nn.GRU(width, width)", "self.out(self.rnn(tokens.padded)[0][:, 0])", "the other texts"),
        ("", "self.out(nn.functional.dropout(tokens.mean()))", "Two evaluations"),
        ("self.norm = nn.BatchNorm1d(width)", "self.out(self.norm(tokens.mean()))", "a batch of one in training"),
        ("", f"{SOUND}.squeeze()", r"a batch of one .* shape \[3\]"),
        ("", "self.out(tokens.padded.unfold(1, 4, 1).amax((1, 3)))", "fails on a one-token text"),
        ("", "self.out(tokens.padded.unfold(1, 3, 1).amax((1, 3)))", "fails on an empty text"),
        ("", f"{SOUND} / (tokens.mask.sum(1, keepdim=True) - 2)", "an empty .* not finite"),
        ("self.spare = nn.Linear(2, 2)", SOUND, "No gradient reaches spare.bias, spare.weight"),
        ("self.a = nn.Parameter(torch.zeros(1))", f"{SOUND} * (1 + self.a.relu())", "No gradient reaches a in"),
        ("self.a = nn.Parameter(torch.zeros(1))", f"{SOUND} * (1 + self.a.sqrt())", "gradient of a is not finite"),
        ("", "self.out(tokens.mean().detach())", "No gradient reaches the encoder"),
        ("self.first_token_only = True", SOUND, "first_token_only"),
        ("self.hidden = [nn.Linear(width, width)]", "self.out(self.hidden[0](tokens.mean()))", "saved and loaded"),
        ("self.signals = lambda: dict(bias=self.out.bias)", SOUND, "finite Python numbers"),
        ("options.size", SOUND, "when it is built: AttributeError"),
    ],
)
def test_a_broken_head_is_caught_and_the_fault_is_named(tmp_path, setup, forward, fault):
    (tmp_path / "broken.py").write_text(HEAD.format(setup=setup, forward=forward))
    with pytest.raises(BrokenContract, match=fault):
        check_head(f"{tmp_path}/broken.py:Broken")


def test_an_option_that_the_head_lacks_is_a_mistake_of_the_call():
    with pytest.raises(UserError, match=r"model\.filters"):
        check_head("cnn", filter=3)
