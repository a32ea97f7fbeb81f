"""Every key of a job, and `make_job`, which types settings or says what is wrong with them.

A value of None means that msdf chooses. `search/trial_job.py` does so, once the data and the encoder are known.
"""

import difflib
import json
import math
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from msdf.config.base import Section, Settings, as_list
from msdf.errors import UserError
from msdf.models.heads.options import BUILT_IN, DEFAULT_ARCH, HeadOptions, ScratchOptions, options_class
from msdf.plugins import is_plugin
from msdf.tasks.own_metric import score_name
from msdf.tasks.task import DEFAULT_TASK, Task, chosen_task, task_classes

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
USUAL_TRIALS, TRIALS_BY_TIME = 20, 1000

URI_KEYS = ("tracking.uri", "recovery.storage", "resources.address")  # these may hold credentials
# Other tools' names for our keys, for the hint after an unknown key.
_ALIASES = {
    "learning_rate": "lr",
    "n_trials": "trials",
    "num_samples": "trials",
    "num_train_epochs": "epochs",
    "output": "out",
    "output_dir": "out",
    "timeout": "minutes",
}

Layers = Literal["last", "second_to_last", "sum_all", "sum_last_four", "concat_last_four"]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Columns = Annotated[list[str], BeforeValidator(as_list)]


def _check_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        *others, last = map(repr, choices)
        raise UserError(f"{key} is {value!r}, but it should be {', '.join(others)}{' or ' * bool(others)}{last}.")


def _as_one_name(columns: Any) -> Any:
    """Several columns of labels are read as one, which has their list for its name."""
    if not isinstance(columns, list) or not columns:
        return columns
    return json.dumps(list(map(str, columns)), ensure_ascii=False) if columns[1:] else columns[0]


class DataConfig(Section):
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    folder: str | None = None
    config: str | None = None
    text: Columns | None = None
    long_columns: Literal["share", "start"] = "share"
    pair: str | None = None
    label: Annotated[str | None, BeforeValidator(_as_one_name)] = None
    label_separator: str | None = Field(None, min_length=1)
    positive: str | None = None
    min_precision: float | None = Field(None, gt=0, le=1)
    group: str | None = None
    split: str | None = None
    time: str | None = None
    folds: int | None = Field(None, ge=2, le=20)
    task: str | None = None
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
    linear_probe: bool | None = None
    mark_shared_tokens: bool | None = None
    temperature_scaling: bool | None = None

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


def restart_epochs(epochs: int) -> int:
    return math.ceil(epochs / 3)


class TrainConfig(Section):
    lr: PositiveFloat | None = None
    head_lr: PositiveFloat | None = None
    fusion_lr: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    restarts: NonNegativeInt = 0
    rows: PositiveInt | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt | None = None
    max_length: int | None = Field(None, ge=3)
    long_texts: Literal["start", "start_and_end", "chunks"] = "start"
    lora_rank: NonNegativeInt = 0
    token_dropout: float | None = Field(None, ge=0, lt=1)
    weight_decay: float = Field(0.01, ge=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(0.06, ge=0, lt=1)
    clip: PositiveFloat | None = 1.0
    evals_per_epoch: PositiveInt = 1
    epoch_margin: NonNegativeInt | None = None
    patience: PositiveInt | None = None
    frozen_layers: NonNegativeInt = 0
    layer_decay: float = Field(1.0, gt=0, le=1)
    imbalance: float | None = Field(None, ge=1)
    rare_class: str | None = None
    remedy: Literal["none", "class_weights", "balanced_sampling", "focal"] = "none"
    focal_gamma: float = Field(2.0, ge=0)
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    packed: bool | None = None
    seed: Seed | None = None

    @property
    def cycle_ends(self) -> list[int]:
        """The epochs after which the schedule ends: `epochs`, and then one for each restart."""
        assert self.epochs
        return [self.epochs + restart * restart_epochs(self.epochs) for restart in range(self.restarts + 1)]


class SearchConfig(Section):
    space: str | dict[str, Any] | None = None
    trials: PositiveInt = USUAL_TRIALS
    minutes: PositiveFloat | None = None
    metric: str = "macro_f1"  # Job puts in the task's own default
    direction: Literal["maximize", "minimize"] | None = None
    start_from: str | None = None
    prune: bool = True
    extend: bool = True
    average: NonNegativeInt = 4
    refit: bool | None = None
    confirm_top: NonNegativeInt = 0
    confirm_seeds: PositiveInt = 3

    @model_validator(mode="before")
    @classmethod
    def _minutes_alone_are_the_budget(cls, given: Any) -> Any:
        """Not with `confirm_top`, whose reruns begin only once the trials are used up."""
        alone = given.get("minutes") is not None and str(given.get("confirm_top", 0)) == "0"
        return {"trials": TRIALS_BY_TIME} | given if alone else given


class AblationConfig(Section):
    plan: str | dict[str, Any] = "components"
    seeds: PositiveInt = 5
    tune: NonNegativeInt = 0
    margin: PositiveFloat | None = None
    split: Literal["validation", "test"] = "validation"
    metric: str | None = None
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

    @model_validator(mode="after")
    def _fit_metrics_to_task(self) -> "Job":
        data = self.data
        if self.search.direction and not self.own_metric:
            raise UserError("search.direction is for your own metric, FILE.py:function. A built-in one has its own.")
        metrics = {self.search.metric, self.ablation.metric} - {None, SearchConfig().metric}
        if not (metrics or data.task or data.min_precision) and data.positive is None:
            return self  # the tasks import NumPy, which a mistyped key need not wait for
        _check_choice("data.task", data.task, [name for name, task in task_classes().items() if not task.variant_of])
        if data.positive is not None and data.task not in (None, DEFAULT_TASK):
            raise UserError(f"data.positive names one class, so it does not apply to data.task={data.task}.")
        if (data.min_precision and data.positive is None) or (
            "recall_at_precision" in metrics and not data.min_precision
        ):
            raise UserError("Recall at a precision needs both data.positive and data.min_precision, such as 0.99.")
        if data.task is None and data.positive is None:  # the data will say which task it is
            self.check_metrics(*task_classes().values())
            return self
        task = chosen_task(data)
        if "metric" not in self.search.model_fields_set:
            metric = "recall_at_precision" if data.min_precision else task.default_metric
            # A job is frozen, and this is still its construction.
            object.__setattr__(self, "search", self.search.model_copy(update={"metric": metric}))
        self.check_metrics(task)
        return self

    def check_metrics(self, *tasks: type[Task]) -> None:
        known = dict.fromkeys(metric for task in tasks for metric in task.metrics)
        for key, metric in {"search.metric": self.search.metric, "ablation.metric": self.ablation.metric}.items():
            if metric != self.own_metric:
                if is_plugin(metric or ""):
                    raise UserError("A study takes one metric of your own, but search and ablation name two.")
                _check_choice(key, metric, known)

    @property
    def metric(self) -> str:
        """The name of the score that chooses epochs and winners."""
        return score_name(self.search.metric)

    @property
    def verdict_metric(self) -> str:
        return score_name(self.ablation.metric or self.search.metric)

    @property
    def own_metric(self) -> str | None:
        return next(filter(is_plugin, (self.search.metric, self.ablation.metric or "")), None)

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


def make_job(settings: Settings) -> Job:
    check_keys(settings, [arch_of(settings)])
    try:
        return Job.model_validate(nest(settings))
    except ValidationError as error:
        problems = error.errors()
        place = problems[0]["loc"][:2]
        key = ".".join(map(str, place))
        rules = dict.fromkeys(
            problem["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable to")[0]
            for problem in problems
            if problem["loc"][:2] == place
        )
        value = settings.get(key)
        shown = "empty" if value is None else "set" if key in URI_KEYS else repr(value)  # a URI may hold a password
        raise UserError(f"{key} is {shown}, but it {', or '.join(rules)}.{_hint(key, value)}") from None


def _hint(key: str, value: Any) -> str:
    if isinstance(value, list | dict) and key.startswith(("model.", "train.")):
        return " To try several values, put the key in search.space."
    return " For no value, write null." if str(value).lower() == "none" and value else ""


def typed_value(key: str, value: Any, arch: str) -> Any:
    """One key's value, checked and converted as a job would."""
    return make_job({"model.arch": arch, key: value}).settings()[key]


def keys_for(arch: str) -> set[str]:
    """Every key that a job with this architecture can have."""
    keys = {f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields}
    return keys | {"out", "seed"} | {f"model.{key}" for key in options_class(arch).model_fields}


def arch_of(settings: Settings) -> str:
    return str(settings.get("model.arch", DEFAULT_ARCH))


def check_keys(keys: Iterable[str], archs: Iterable[str]) -> None:
    """Refuse a key that none of the architectures has."""
    archs = list(dict.fromkeys(archs))
    known = set().union(*map(keys_for, archs))
    for key in keys:
        if key in known:
            continue
        if key in SECTIONS:
            example = f"{key}.{next(iter(SECTIONS[key].model_fields))}"
            other = " A training file is data.train." if key == "train" else ""
            raise UserError(f"'{key}' is a section, not a key. Set a key inside it, such as {example}.{other}")
        if owners := [arch for arch in BUILT_IN if key in keys_for(arch)]:
            raise UserError(f"{key} is an option of {', '.join(owners)}, and model.arch is {' or '.join(archs)}.")
        meant = " or ".join(f"'{name}'" for name in _nearest_keys(key, known))
        raise UserError(f"Unknown key '{key}'." + (f" Did you mean {meant}?" if meant else ""))


def _nearest_keys(key: str, known: Collection[str]) -> list[str]:
    """Matches the name in every section, as users often put the right name in the wrong one."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    by_name: dict[str, list[str]] = {}
    for each in sorted(known):
        by_name.setdefault(each.rpartition(".")[2], []).append(each)
    if names := difflib.get_close_matches(_ALIASES.get(name, name), by_name, n=1, cutoff=0.8 if section else 0.6):
        return [each for each in by_name[names[0]] if each.startswith(f"{section}.")] or by_name[names[0]]
    return difflib.get_close_matches(key.lower(), known if section else SECTIONS, n=1)
