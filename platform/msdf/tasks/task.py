"""The interface of a task, and how one is found.

To add a kind of target, subclass `Task` in a new file of this package. The file's name is its `data.task`.
Every file here is imported to check a job, so import torch, scikit-learn, SciPy and `msdf.data` inside methods.

Two words are used throughout. `targets` is an array of the right answers, and `predictions` is a [rows, outputs]
array of what a model gives. Both have one entry for each row.
"""

from __future__ import annotations

import functools
import importlib
import math
import pkgutil
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import msdf.tasks
from msdf.errors import UserError
from msdf.tasks.own_metric import OwnMetric

if TYPE_CHECKING:
    import numpy as np
    import torch
    from scipy.sparse import csr_matrix

    from msdf.config.schema import DataConfig, TrainConfig
    from msdf.data.rows import Rows
    from msdf.tasks.intervals import Measurement

DEFAULT_TASK = "classification"
NOISE_ROWS = 5  # a lead of this many validation rows is more often luck than a better model (docs/models.md)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Scores = dict[str, float]
Mode = Literal["min", "max"]
Loss = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]  # from logits and targets to each row's loss


@dataclass(frozen=True)
class Metric:
    """What is known of a metric before any row is scored. Tasks that share a metric's name must agree on this."""

    mode: Mode = "max"
    bounds: tuple[float, float] = (0.0, 1.0)  # the upper one, or both, may be infinite
    percent: bool = True  # how reports show it
    graded: bool = False  # a row counts by degrees, not as right or wrong

    def merit(self, value: float) -> float:
        """The score with its sign set so that higher is better."""
        return -value if self.mode == "min" else value


_own_metrics: dict[str, Metric] = {}  # of the tasks that this process has made


@dataclass(frozen=True)
class Targets:
    """The label column of one file, encoded."""

    values: np.ndarray  # for every row; arbitrary where `known` is false
    known: np.ndarray  # whether each row has a target
    counts: Counter[str] = field(default_factory=Counter)  # rows of each label, for `msdf check`
    names: dict[str, str] = field(default_factory=dict)  # from the labels in the file to `Task.labels`


@dataclass(frozen=True)
class Task(ABC):
    """A kind of target, fitted to one data set. A subclass's own fields are saved as JSON with studies and models."""

    labels: list[str]  # a name for each of the model's outputs
    own: OwnMetric | None = field(default=None, kw_only=True)

    metrics: ClassVar[dict[str, Metric]]  # all that `built_in_scores` returns
    default_metric: ClassVar[str]
    headline_metrics: ClassVar[tuple[str, ...]]  # the columns of the report's score tables
    answer_types: ClassVar[dict[str, Literal["string", "double"]]]  # the columns of `answers`
    baseline_name: ClassVar[str]
    problem_type: ClassVar[str]  # Transformers' name for it, which says how logits become predictions
    example_answer: ClassVar[str] = "print(scores)"  # the last lines of an exported model's example
    cells_are_classes: ClassVar[bool] = False  # if so, reading stops at the limit on the number of classes
    has_threshold: ClassVar[bool] = False  # if so, stored predictions have it as one more column
    variant_of: ClassVar[str | None] = None  # the `data.task` under which other keys choose this one
    batches_an_output: ClassVar[int] = 2  # that small data needs, with a warm start

    def __post_init__(self) -> None:
        if self.own:
            _own_metrics[self.own.name] = self.metric(self.own.name)

    # Reading and splitting

    @classmethod
    def evidence(cls, cells: Collection[str], config: DataConfig) -> str | None:
        """What the label column's distinct cells hold, if that leaves no doubt that they are this task's."""
        return None

    @classmethod
    @abstractmethod
    def read(cls, files: Mapping[str, Rows], config: DataConfig, notes: list[str]) -> tuple[Self, dict[str, Targets]]:
        """The task of a study's files, and their targets. Both mappings are by split. `notes` go to the user."""

    @abstractmethod
    def read_new(
        self, rows: Rows, config: DataConfig, names: Mapping[str, str], notes: list[str]
    ) -> tuple[Self, Targets]:
        """The task that scores a saved model on a new file, and the file's targets. `names` are the training file's."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A whole number from 0 for each row. Splits and samples keep the share of each."""

    def stratum_name(self, stratum: int) -> str:
        return str(stratum)

    def check_training_targets(self, targets: np.ndarray) -> None:  # noqa: B027
        """Raise UserError if nothing can be learnt from the rows that are left for training."""

    # Training

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def train_defaults(self, targets: np.ndarray, config: TrainConfig) -> dict[str, Any]:
        """Values for the `train` keys that depend on the training targets. Refuses keys that do not suit them."""
        if config.imbalance is not None or config.rare_class is not None or config.remedy != "none":
            raise UserError(f"train.imbalance, train.rare_class and train.remedy do not apply to {self.name()}.")
        return {}

    def training_rows(self, targets: np.ndarray, config: TrainConfig) -> np.ndarray | None:
        """The indices of the rows to train on, or None for all."""
        return None

    def sampling_weights(self, targets: np.ndarray, config: TrainConfig) -> np.ndarray | None:
        """Weights by which an epoch draws its rows, or None to take each row once."""
        return None

    @abstractmethod
    def loss(self, targets: np.ndarray, config: TrainConfig, device: torch.device) -> Loss:
        """The loss for a trial that trains on these targets."""

    # Predicting

    @abstractmethod
    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        """The head's outputs as they are stored and scored."""

    def temperature(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """The divisor of the logits that calibrates them on these rows."""
        return 1.0

    def threshold(self, targets: np.ndarray, predictions: np.ndarray) -> float:
        """The one that decides best on these rows."""
        raise NotImplementedError

    def with_threshold(self, predictions: np.ndarray, threshold: float) -> np.ndarray:
        import numpy as np

        return np.insert(predictions[:, : self.outputs], self.outputs, threshold, axis=1)

    def decided(self, targets: np.ndarray, predictions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each split's predictions, with the threshold that validation's `targets` choose, if the task has one."""
        if not self.has_threshold:
            return predictions
        threshold = self.threshold(targets, predictions["validation"])
        return {split: self.with_threshold(each, threshold) for split, each in predictions.items()}

    def padded(self, predictions: np.ndarray) -> np.ndarray:
        """With a probability of 0 for each label that `read_new` added."""
        import numpy as np

        known = predictions.shape[1] - self.has_threshold
        return np.insert(predictions, [known] * (self.outputs - known), 0, axis=1)

    @abstractmethod
    def answers(self, predictions: np.ndarray) -> dict[str, list[Any]]:
        """What a user gets for each row, by column. The first column is the answer itself."""

    @abstractmethod
    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        """The answers as scikit-learn's metrics take them."""

    @abstractmethod
    def ideal(self, targets: np.ndarray) -> np.ndarray:
        """The predictions of a model that is always right."""

    @property
    def typed_labels(self) -> list[Any]:
        """The labels as Python callers get them: integers if all are whole numbers."""
        numbered = all(map(_WHOLE_NUMBER.fullmatch, self.labels))
        return [int(label) for label in self.labels] if numbered else self.labels

    # Scoring

    @property
    def metric_names(self) -> list[str]:
        return [*self.metrics, *([self.own.name] if self.own else [])]

    def metric(self, name: str) -> Metric:
        if self.own and name == self.own.name:
            return Metric(self.own.mode, (-math.inf, math.inf), percent=False)
        return self.metrics[name]

    def score(self, targets: np.ndarray, predictions: np.ndarray) -> Scores:
        own = {self.own.name: self.own.score(self, targets, predictions)} if self.own else {}
        return self.built_in_scores(targets, predictions) | own

    def measure(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement:
        """One score with each row's influence on it. Intervals and ablation verdicts are built on this."""
        if self.own and metric == self.own.name:
            return self.own.measure(self, targets, predictions)
        return self.measure_built_in(targets, predictions, metric)

    @abstractmethod
    def built_in_scores(self, targets: np.ndarray, predictions: np.ndarray) -> Scores: ...

    @abstractmethod
    def measure_built_in(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement: ...

    @abstractmethod
    def row_losses(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """How far each row's prediction lies from its target."""

    @abstractmethod
    def fit_baseline(self, features: csr_matrix, targets: np.ndarray) -> Callable[[csr_matrix], np.ndarray]:
        """Fit a linear model on TF-IDF features, of which there may be none. Returns its function to predictions."""

    def unit(self, metric: str) -> float:
        """About what a metric would lose if every row went wrong. Margins of a few rows are shares of this."""
        return self.own.unit if self.own and metric == self.own.name else 1.0

    def noise_margin(self, metric: str, split_size: int, rows: int = NOISE_ROWS) -> float:
        """A lead of that many rows, as a difference of scores. Capped, so that a tiny split still shows a collapse."""
        return min(rows / split_size, 0.25) * self.unit(metric)

    def mode(self, metric: str) -> Mode:
        return self.metric(metric).mode

    def merit(self, metric: str, value: float) -> float:
        return self.metric(metric).merit(value)

    def interval(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> tuple[float, float]:
        return self.measure(targets, predictions, metric).interval(self.metric(metric).bounds)

    def evaluate(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> dict[str, Any]:
        """The scores as `msdf evaluate` gives them."""
        return {
            "scores": self.score(targets, predictions),
            "metric": metric,
            "interval": list(self.interval(targets, predictions, metric)),
            "per_class": self.per_class(targets, predictions),
        }

    # The report leaves out whatever a task does not give here.

    def describe(self) -> str:
        return self.name()

    def per_class(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, Scores]:
        """The precision, recall, f1 and support of each label."""
        return {}

    def confusion(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray | None:
        """Counts with true labels down and predicted labels across."""
        return None

    def mistakes(self, targets: np.ndarray, predictions: np.ndarray, most: int) -> dict[int, dict[str, str]] | None:
        """The worst rows first, by index, each with its cells for a table."""
        return None

    # Saving

    @classmethod
    def name(cls) -> str:
        return cls.__module__.rpartition(".")[2]

    def saved(self) -> dict[str, Any]:
        """What `load_task` needs beside the labels, which studies and models keep under a key of their own."""
        left_out = ("labels",) if self.own else ("labels", "own")
        return {"name": self.name()} | {key: value for key, value in asdict(self).items() if key not in left_out}


@functools.cache
def task_classes() -> dict[str, type[Task]]:
    """Every kind of task, by name."""
    found = {}
    for file in pkgutil.iter_modules(msdf.tasks.__path__):
        module = importlib.import_module(f"msdf.tasks.{file.name}")
        for value in vars(module).values():
            is_task = isinstance(value, type) and issubclass(value, Task) and value is not Task
            if is_task and value.__module__ == module.__name__:
                found[file.name] = value
    return found


def task_class(name: str | None) -> type[Task]:
    if (name := name or DEFAULT_TASK) not in task_classes():
        raise UserError(f"This msdf has no task '{name}', only {', '.join(task_classes())}. Upgrade msdf.")
    return task_classes()[name]


def chosen_task(config: DataConfig) -> type[Task]:
    return task_class("positive_class" if config.positive is not None else config.task)


def load_task(labels: list[str], saved: Mapping[str, Any] | None) -> Task:
    """The inverse of `Task.saved`. A study or a model that records no task is a classification."""
    fields = dict(saved or {})
    own = OwnMetric(**fields.pop("own")) if "own" in fields else None
    return task_class(fields.pop("name", None))(labels, own=own, **fields)


def find_metric(name: str) -> Metric:
    """For code that has no task at hand. A score that no task lists, such as one class's recall, is a share."""
    built_in = (kind.metrics[name] for kind in task_classes().values() if name in kind.metrics)
    return next(built_in, _own_metrics.get(name, Metric()))
