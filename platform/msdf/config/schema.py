"""Every key of a job. None means that msdf chooses; docs/configuration.md says how."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from msdf.config.base import Section, Settings, as_list
from msdf.errors import UserError
from msdf.models.heads.options import DEFAULT_ARCH, HeadOptions, ScratchOptions, options_class

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

Metric = Literal[
    "accuracy",
    "macro_f1",
    "macro_precision",
    "macro_recall",
    "weighted_f1",
    "weighted_precision",
    "weighted_recall",
    "auc",
    "loss",
]
Layers = Literal["last", "second_to_last", "sum_all", "sum_last_four", "concat_last_four"]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Columns = Annotated[list[str], BeforeValidator(as_list)]


class DataConfig(Section):
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    folder: str | None = None
    config: str | None = None
    text: Columns | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None
    task: Literal["classification"] | None = None
    header: bool | None = None
    separator: str | None = None
    quoting: Literal["double", "backslash", "none"] | None = None
    encoding: str | None = None
    sheet: str | None = None
    label_names: list[str] | dict[str, str] | str | None = None
    validation_share: float = Field(0.1, gt=0, lt=1)
    test_share: float = Field(0.1, ge=0, lt=1)
    max_rows: PositiveInt | None = None
    drop_overlap: bool = True
    same_text: Literal["loose", "exact"] = "loose"


class ModelConfig(Section):
    """The keys that all architectures share. Any other key belongs to the architecture's own options."""

    model_config = ConfigDict(extra="allow")

    arch: str = DEFAULT_ARCH
    encoder: str = DEFAULT_ENCODER
    revision: str | None = None
    trust_remote_code: bool = False
    layers: Layers = "last"

    @model_validator(mode="before")
    @classmethod
    def _check_options(cls, given: Any) -> Any:
        shared = {key: value for key, value in given.items() if key in cls.model_fields}
        own = {key: value for key, value in given.items() if key not in shared}
        options = options_class(str(shared.get("arch", DEFAULT_ARCH))).model_validate(own)
        return shared | options.model_dump(mode="json")

    @property
    def options(self) -> HeadOptions:
        return options_class(self.arch).model_validate(self.model_extra)

    @property
    def source(self) -> str:
        return f"{self.encoder}@{self.revision}" if self.revision else self.encoder

    @property
    def from_scratch(self) -> bool:
        return issubclass(options_class(self.arch), ScratchOptions)


class TrainConfig(Section):
    lr: PositiveFloat | None = None
    head_lr: PositiveFloat | None = None
    fusion_lr: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt | None = None
    max_length: int | None = Field(None, ge=3)
    weight_decay: float = Field(0.01, ge=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(0.06, ge=0, lt=1)
    clip: PositiveFloat | None = 1.0
    evals_per_epoch: PositiveInt = 1
    patience: PositiveInt | None = None
    frozen_layers: NonNegativeInt = 0
    layer_decay: float = Field(1.0, gt=0, le=1)
    imbalance: float | None = Field(None, ge=1)
    rare_class: str | None = None
    remedy: Literal["none", "class_weights", "balanced_sampling", "focal"] = "none"
    focal_gamma: float = Field(2.0, ge=0)
    precision: Literal["auto", "float32", "bf16"] = "auto"
    packed: bool | None = None
    seed: Seed | None = None


class SearchConfig(Section):
    space: str | dict[str, Any] | None = None
    trials: PositiveInt = 20
    minutes: PositiveFloat | None = None
    metric: Metric = "macro_f1"
    prune: bool = True
    confirm_top: NonNegativeInt = 0
    confirm_seeds: PositiveInt = 3


class AblationConfig(Section):
    plan: str | dict[str, Any] = "components"
    seeds: PositiveInt = 5
    split: Literal["validation", "test"] = "validation"
    metric: Metric | None = None
    start_from: str | None = None
    same_recipe: bool = False


class ResourcesConfig(Section):
    address: str | None = None
    workers_per_trial: PositiveInt = 1
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    cpus_per_worker: PositiveInt | Literal["auto"] = "auto"
    concurrent_trials: PositiveInt | Literal["auto"] = "auto"


class RecoveryConfig(Section):
    storage: str | None = None
    checkpoint_minutes: PositiveFloat = 10.0
    stall_minutes: PositiveFloat = 15.0
    retries: NonNegativeInt = 3


class TrackingConfig(Section):
    uri: str | None = None
    experiment: str = "msdf"
    register_as: str | None = None

    @field_validator("uri")
    @classmethod
    def _has_scheme(cls, uri: str | None) -> str | None:
        if uri and "://" not in uri and not uri.startswith(("file:", "databricks")):
            raise ValueError("should be a URI, such as http://localhost:5000 or sqlite:///mlflow.db, not a folder")
        return uri

    @field_validator("register_as")
    @classmethod
    def _is_model_name(cls, name: str | None) -> str | None:
        if name and {"/", ":"} & set(name):
            raise ValueError("should hold neither / nor :, which MLflow refuses in a model's name")
        return name


class Job(Section):
    out: str | None = None
    seed: Seed = 0
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    search: SearchConfig = Field(default_factory=SearchConfig)
    ablation: AblationConfig = Field(default_factory=AblationConfig)
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)
    recovery: RecoveryConfig = Field(default_factory=RecoveryConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)

    def settings(self, *sections: str) -> Settings:
        """The job by dotted key: all of it, or only the named sections."""
        return flatten(self.model_dump(mode="json", include=set(sections) or None))


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Job.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


def flatten(nested: dict[str, Any]) -> Settings:
    flat: Settings = {}
    for name, value in nested.items():
        if name in SECTIONS and isinstance(value, dict | None):
            more = {f"{name}.{key}": inner for key, inner in (value or {}).items()}
        else:
            more = {str(name): value}
        if twice := more.keys() & flat.keys():
            raise UserError(f"{twice.pop()} is set twice.")
        flat |= more
    return flat


def nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in settings.items():
        section, _, key = dotted.partition(".")
        if key:
            nested.setdefault(section, {})[key] = value
        else:
            nested[section] = value
    return nested
