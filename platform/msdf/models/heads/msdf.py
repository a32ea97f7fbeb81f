"""MSDF (Zhou et al.): a gated branch on the first token and a recurrent branch on the rest, fused."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.environment import gpu_preview
from msdf.models.attention import SelfAttention
from msdf.models.graphs import Graphed
from msdf.models.heads.base import Head, classify
from msdf.models.heads.options import MsdfOptions
from msdf.models.packing import Tokens
from msdf.models.recurrent import Bidirectional


class Afm(nn.Module):
    """The channel gate of equations 1 to 6. It starts as the identity."""

    graphed = False  # its seventy small kernels take the host far longer than the GPU

    def __init__(self, width: int, norm: str) -> None:
        super().__init__()
        self.norm = norm
        self.alpha = nn.Parameter(torch.ones(width))
        self.beta = nn.Parameter(torch.zeros(width))
        self.gamma = nn.Parameter(torch.zeros(width))
        self.log_epsilon = nn.Parameter(torch.tensor(math.log(1e-5)))
        narrow = max(width // 16, 1)
        self.act = nn.Sequential(nn.Linear(width, narrow, bias=False), nn.GELU(), nn.Linear(narrow, width, bias=False))
        self.shifts: list[Tensor] = []

    @cached_property
    def _graphed(self) -> Graphed:
        return Graphed(self, self.norm)

    def forward(self, features: Tensor) -> Tensor:
        if self.graphed and self.training and features.is_cuda and gpu_preview():
            return self._graphed(Afm._gate, True, features)
        return self._gate(features)

    def _gate(self, features: Tensor) -> Tensor:
        epsilon = self.log_epsilon.exp()
        if self.norm == "l2":
            energy = self.alpha * (features.square() + epsilon).sqrt()
            spread = energy.square()
        else:
            energy = self.alpha * features.abs()
            spread = energy.abs()
        scale = self.gamma * (spread.mean(1, keepdim=True) + epsilon).rsqrt()
        shift = torch.tanh(self.act(energy * scale) + self.beta)
        if not self.training:
            self.shifts.append(shift.detach().abs().mean(1))
        return features * (1 + shift)


class Vcdm(nn.Module):
    def __init__(self, width: int, classes: int, options: MsdfOptions) -> None:
        super().__init__()
        channels = options.conv_channels
        self.kept = options.kept_features or channels
        self.afm = nn.Identity() if options.afm == "none" else Afm(width, options.afm)
        self.region = nn.Conv2d(1, channels, (3, width))
        self.conv = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0))
        self.classify = classify(self.kept, classes, options.dropout)

    def forward(self, first: Tensor) -> Tensor:
        # On three copies of one vector, the two convolutions reduce to these two linear layers (docs/models.md).
        hidden = functional.linear(self.afm(first), self.region.weight.sum((1, 2)), self.region.bias).relu()
        hidden = functional.linear(hidden, self.conv.weight[:, :, 1, 0], self.conv.bias).relu()
        return self.classify(hidden[:, : self.kept])


class Bmha(nn.Module):
    def __init__(self, width: int, classes: int, options: MsdfOptions) -> None:
        super().__init__()
        size = options.gru_size or width // 2
        self.attention = SelfAttention(width, options.num_heads or 1)
        self.narrow = nn.Sequential(nn.Dropout(options.dropout or 0.0), nn.Linear(width, size))
        self.gru = Bidirectional(nn.GRU, size, size)
        self.classify = nn.Linear(2 * size, classes)

    def forward(self, tokens: Tokens) -> Tensor:
        rest = tokens.sliced(1)
        return self.classify(self.gru.final_states(rest.like(self.narrow(self.attention(rest)))))


class Msdf(Head):
    def __init__(self, width: int, classes: int, options: MsdfOptions) -> None:
        super().__init__(width, classes, options)
        self.vcdm = Vcdm(width, classes, options) if options.branches != "bmha" else None
        self.bmha = Bmha(width, classes, options) if options.branches != "vcdm" else None
        self.first_token_only = self.bmha is None
        self.weighted = options.branches == "both" and options.fusion != "sum"
        if self.weighted:
            start = torch.tensor(options.fusion_init).logit()
            self.fusion_logit = nn.Parameter(start, requires_grad=options.fusion == "learned")

    def forward(self, tokens: Tokens) -> Tensor:
        vcdm = self.vcdm(tokens.first) if self.vcdm else 0
        bmha = self.bmha(tokens) if self.bmha else 0
        if not self.weighted:
            return vcdm + bmha  # type: ignore[return-value]
        weight = self.fusion_logit.sigmoid()
        return weight * vcdm + (1 - weight) * bmha

    def signals(self) -> dict[str, float]:
        signals = {"fusion_weight": self.fusion_logit.sigmoid().item()} if self.weighted else {}
        if self.vcdm and isinstance(self.vcdm.afm, Afm) and self.vcdm.afm.shifts:
            signals["gate_shift"] = torch.cat(self.vcdm.afm.shifts).mean().item()
            self.vcdm.afm.shifts.clear()
        return signals
