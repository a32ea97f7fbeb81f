"""Each architecture's options and default recipe. They live apart from the modules, which need torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from msdf.config.base import Section
from msdf.config.plugins import import_object, is_plugin
from msdf.errors import UserError, nearest


@dataclass(frozen=True)
class Recipe:
    """Settings that are known to train well, used for whatever the job leaves open."""

    lr: float
    head_lr: float
    dropout: float
    epochs: int = 3


RECIPE_KEYS = ("train.lr", "train.head_lr", "train.fusion_lr", "model.dropout")

# By the number of parameters in the encoder's layers: small encoders want far higher rates.
RECIPES_BY_SIZE = (
    (5e6, Recipe(lr=2e-4, head_lr=1e-3, dropout=0.3)),
    (3e7, Recipe(lr=1e-4, head_lr=1e-3, dropout=0.3)),
    (2e8, Recipe(lr=3e-5, head_lr=3e-4, dropout=0.4)),
    (float("inf"), Recipe(lr=1e-5, head_lr=1e-4, dropout=0.4)),
)


class HeadOptions(Section):
    """The `model.*` keys that belong to one architecture."""

    dropout: float | None = Field(None, ge=0, lt=1)

    @classmethod
    def recipe(cls, encoder_parameters: float) -> Recipe:
        return next(recipe for limit, recipe in RECIPES_BY_SIZE if encoder_parameters < limit)


class MsdfOptions(HeadOptions):
    branches: Literal["both", "vcdm", "bmha"] = "both"
    afm: Literal["l2", "l1", "none"] = "l2"
    conv_channels: PositiveInt = 250
    kept_features: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    gru_size: PositiveInt | None = None
    fusion: Literal["learned", "fixed", "sum"] = "learned"
    fusion_init: float = Field(0.6, gt=0, lt=1)


class ClsOptions(HeadOptions):
    dropout: float | None = Field(0.1, ge=0, lt=1)


class AttentionPoolOptions(ClsOptions):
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


# name: (options, module class in msdf.models.heads.<name>)
BUILT_IN: dict[str, tuple[type[HeadOptions], str]] = {
    "msdf": (MsdfOptions, "Msdf"),
    "cls": (ClsOptions, "Cls"),
    "attention_pool": (AttentionPoolOptions, "AttentionPool"),
    "cnn": (CnnOptions, "Cnn"),
    "bigru_cnn": (BigruCnnOptions, "BigruCnn"),
    "rcnn": (RecurrentOptions, "Rcnn"),
    "dpcnn": (CnnOptions, "Dpcnn"),
    "lstm": (LstmOptions, "Lstm"),
    "transformer": (TransformerOptions, "Transformer"),
    "gat": (GatOptions, "Gat"),
}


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
