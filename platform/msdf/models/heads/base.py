"""The class that every head derives from."""

import importlib
from typing import Any, ClassVar

from torch import Tensor, nn

from msdf.config.schema import ModelConfig
from msdf.models.heads.options import BUILT_IN, HeadOptions
from msdf.models.packing import Tokens
from msdf.plugins import import_object


class Head(nn.Module):
    """Token vectors to logits. A text's logits must not depend on the other texts in its batch."""

    Options: ClassVar[type[HeadOptions]] = HeadOptions
    first_token_only = False  # lets the encoder skip most of its last layer

    def __init_subclass__(cls) -> None:
        if taken := sorted(getattr(cls.Options, "model_fields", {}).keys() & ModelConfig.model_fields.keys()):
            raise TypeError(f"{cls.__name__} needs another name for its option: model.{taken[0]} is a key of msdf's")

    def __init__(self, width: int, classes: int, options: Any) -> None:
        super().__init__()

    def forward(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def signals(self) -> dict[str, float]:
        """Numbers to plot as curves. Called once after each pass over evaluation rows."""
        return {}


def classify(width: int, classes: int, dropout: float | None) -> nn.Module:
    """The last stage of every built-in head."""
    return nn.Sequential(nn.Dropout(dropout or 0.0), nn.Linear(width, classes))


def head_class(arch: str) -> type[Head]:
    if arch in BUILT_IN:
        module, name = BUILT_IN[arch][1].split(".")
        return getattr(importlib.import_module(f"msdf.models.heads.{module}"), name)
    return import_object(arch)
