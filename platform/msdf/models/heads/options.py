"""Each head's options, and all else that msdf asks of a head: its defaults, checks, search space and curves.

This module imports no torch, so that a mistyped `model.*` key is answered at once.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from msdf.config.base import Section, Settings
from msdf.errors import UserError, nearest
from msdf.plugins import import_object, is_plugin


@dataclass(frozen=True)
class Recipe:
    """Settings that train well. They are the defaults for what a job leaves open."""

    lr: float
    head_lr: float
    dropout: float
    epochs: int = 3
    is_tiny: bool = False  # such an encoder learns small data slowly, and overfits large data's words
    epochs_on_plenty: int | None = None  # where each class has thousands of rows, if not `epochs`


@dataclass(frozen=True)
class Curve:
    """How the report draws one of a head's signals."""

    title: str
    note: str = ""
    start_key: str | None = None  # the setting that gives its value before training


PRETRAINED_ONLY = ("model.linear_probe", "model.mark_shared_tokens")
RECIPE_KEYS = ("train.lr", "train.head_lr", "train.fusion_lr", "model.dropout")

# By the number of parameters in the encoder's layers: small encoders want far higher rates.
RECIPES_BY_SIZE = (
    (5e6, Recipe(lr=2e-4, head_lr=1e-3, dropout=0.3, is_tiny=True)),
    (3e7, Recipe(lr=1e-4, head_lr=1e-3, dropout=0.3, epochs_on_plenty=2)),
    (2e8, Recipe(lr=3e-5, head_lr=3e-4, dropout=0.4, epochs_on_plenty=2)),
    (float("inf"), Recipe(lr=1e-5, head_lr=1e-4, dropout=0.4, epochs_on_plenty=2)),
)


def layer_parameters(encoder_config: Any) -> int:
    """About how many parameters an encoder has, without its embeddings."""
    return 12 * encoder_config.num_hidden_layers * encoder_config.hidden_size**2


class HeadOptions(Section):
    """The `model.*` keys that belong to one architecture."""

    default_space: ClassVar[str] = "basic"  # a file in search_spaces/
    # Keys whose value must divide the width of the head's input. A search offers only the values that do.
    width_divisors: ClassVar[tuple[str, ...]] = ("model.num_heads",)
    wants_probe: ClassVar[bool] = False  # whether model.linear_probe is on by default, on small data
    own_rates: ClassVar[dict[str, str]] = {}  # by parameter name, the `train` key that replaces head_lr
    signal_curves: ClassVar[dict[str, Curve]] = {}  # by the name that `Head.signals` gives

    dropout: float | None = Field(None, ge=0, lt=1)

    @classmethod
    def recipe(cls, encoder_parameters: float) -> Recipe:
        return next(recipe for limit, recipe in RECIPES_BY_SIZE if encoder_parameters < limit)

    @classmethod
    def defaults_for(cls, encoder_config: Any) -> Settings:
        """Values for the keys that a job leaves open, given the encoder's Transformers configuration."""
        recipe = cls.recipe(layer_parameters(encoder_config))
        return {
            "model.dropout": recipe.dropout,
            "model.num_heads": encoder_config.num_attention_heads,
            "train.lr": recipe.lr,
            "train.head_lr": recipe.head_lr,
            "train.epochs": recipe.epochs,
        }

    def input_width(self, encoder_width: int) -> int:
        return encoder_width

    def check_fit(self, width: int) -> None:
        """Raises UserError if the head cannot be built on vectors of this width."""
        for key in self.width_divisors:
            if width % (value := getattr(self, key.removeprefix("model."), None) or 1):
                fitting = ", ".join(str(count) for count in range(1, 33) if width % count == 0)
                raise UserError(f"{key} is {value}, which does not divide the width {width}. These do: {fitting}.")


class MsdfOptions(HeadOptions):
    default_space = "msdf"
    wants_probe = True
    own_rates: ClassVar[dict[str, str]] = {"fusion_logit": "fusion_lr"}
    signal_curves: ClassVar[dict[str, Curve]] = {
        "fusion_weight": Curve(
            "Fusion weight", "The share of the logits that comes from the VCDM branch.", "model.fusion_init"
        ),
        "gate_shift": Curve("Gate shift", "How far the AFM gate is from 1. At 0 it changes nothing."),
    }

    branches: Literal["both", "vcdm", "bmha"] = "both"
    afm: Literal["l2", "l1", "none"] = "l2"
    conv_channels: PositiveInt = 250
    kept_features: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    gru_size: PositiveInt | None = None
    fusion: Literal["learned", "fixed", "sum"] = "learned"
    fusion_init: float = Field(0.6, gt=0, lt=1)

    def check_fit(self, width: int) -> None:
        super().check_fit(width)
        if (self.kept_features or 0) > self.conv_channels:
            raise UserError(f"model.kept_features cannot be more than model.conv_channels ({self.conv_channels}).")


class ClsOptions(HeadOptions):
    dropout: float | None = Field(0.1, ge=0, lt=1)


class AttentionPoolOptions(ClsOptions):
    default_space = "attention_pool"

    hidden_dim: PositiveInt = 512
    alpha: float = Field(0.5, ge=0, le=1)
    pool_over: Literal["tokens", "attended"] = "tokens"


class CnnOptions(HeadOptions):
    filters: PositiveInt = 128


class RecurrentOptions(HeadOptions):
    rnn_size: PositiveInt | None = None


class BigruCnnOptions(CnnOptions, RecurrentOptions):
    pass


class ScratchOptions(HeadOptions):
    """An architecture that takes only the encoder's tokenizer and learns its own word vectors."""

    rate: ClassVar[float] = 2e-3
    embedding_dim: PositiveInt = 128

    @classmethod
    def recipe(cls, encoder_parameters: float) -> Recipe:
        return Recipe(lr=cls.rate, head_lr=cls.rate, dropout=0.3, epochs=5)

    def input_width(self, encoder_width: int) -> int:
        return self.embedding_dim


class LstmOptions(ScratchOptions, RecurrentOptions):
    pass


class TransformerOptions(ScratchOptions):
    rate: ClassVar[float] = 1e-3
    num_heads: PositiveInt | None = 4
    num_layers: PositiveInt = 2


class GatOptions(ScratchOptions):
    num_heads: PositiveInt | None = 4
    num_layers: PositiveInt = 2
    window: PositiveInt = 3


# name: (options, the head's module and class in this package)
BUILT_IN: dict[str, tuple[type[HeadOptions], str]] = {
    "msdf": (MsdfOptions, "msdf.Msdf"),
    "cls": (ClsOptions, "baselines.Cls"),
    "attention_pool": (AttentionPoolOptions, "baselines.AttentionPool"),
    "cnn": (CnnOptions, "baselines.Cnn"),
    "bigru_cnn": (BigruCnnOptions, "baselines.BigruCnn"),
    "rcnn": (RecurrentOptions, "baselines.Rcnn"),
    "dpcnn": (CnnOptions, "baselines.Dpcnn"),
    "lstm": (LstmOptions, "baselines.Lstm"),
    "transformer": (TransformerOptions, "baselines.Transformer"),
    "gat": (GatOptions, "baselines.Gat"),
}
DEFAULT_ARCH = "msdf"
# Of built-in heads only, because a report must not run a user's code.
SIGNAL_CURVES = {name: curve for options, _ in BUILT_IN.values() for name, curve in options.signal_curves.items()}


def options_class(arch: str) -> type[HeadOptions]:
    if arch in BUILT_IN:
        return BUILT_IN[arch][0]
    if not is_plugin(arch):
        raise UserError(
            f"model.arch: there is no architecture '{arch}'.{nearest(arch.lower(), BUILT_IN)} "
            f"The built-in ones are {', '.join(BUILT_IN)}; your own is written FILE.py:Class or module:Class."
        )
    options = getattr(import_object(arch), "Options", None)
    if not (isinstance(options, type) and issubclass(options, HeadOptions)):
        raise UserError(f"model.arch: '{arch}' must be a subclass of msdf.Head, with Options from msdf.HeadOptions.")
    return options
