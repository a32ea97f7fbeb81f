"""A study as its readers see it: the summary, the report and the MLflow mirror."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from msdf.config.base import Settings
from msdf.config.request import for_digest
from msdf.config.schema import Job, restart_epochs
from msdf.errors import UserError
from msdf.tasks.task import Scores, Task, find_metric

Kind = Literal["train", "tune", "ablate"]
Status = Literal["running", "finished", "stopped", "failed"]
State = Literal["running", "complete", "pruned", "failed"]
Rival = Literal["first", "floor", "frozen"]  # a search's first trial, TF-IDF, and the frozen encoder
FROZEN = "the frozen encoder with a linear probe"


@dataclass(frozen=True)
class Trial:
    number: int
    state: State
    params: Settings  # what the search chose, or what the variant changes
    settings: Settings  # every model and train key, with nothing left open
    variant: str | None = None  # its name in an ablation plan
    confirms: int | None = None  # the search trial that it repeats on a fresh seed
    continues: int | None = None  # the trial that it trains further, and whose curve it began with
    planned: str | None = None  # in a tuned ablation, its key in the plan
    tuning: bool = False  # whether it is part of a variant's own search
    # Each point has step, epoch, time and train_loss. A pruning check adds `probe`; an evaluation adds
    # `validation` (Scores) and `signals` (what the head reports, such as fusion_weight).
    curve: list[dict[str, Any]] = field(default_factory=list)
    validation: Scores | None = None  # at its best evaluation
    best_epoch: float | None = None
    inference_ms: float | None = None  # per validation row, on the worker that trained it
    parameters: int | None = None
    error: str | None = None
    started: float = 0.0  # Unix time
    seconds: float = 0.0
    earlier_seconds: float = 0.0  # of the trials that it continues

    @property
    def seed(self) -> int:
        return int(self.settings["train.seed"])

    @property
    def is_sampled(self) -> bool:
        """Whether it is a first try of its settings, and so no rerun or extension."""
        return self.confirms is None and self.continues is None

    @property
    def variant_run(self) -> str:
        return f"{self.variant}, " + (
            f"search trial {self.key.rpartition('-')[2]}" if self.tuning else f"seed {self.seed}"
        )

    @property
    def restart_share(self) -> float:
        """A restart's epochs, as a share of those that the trial has had."""
        return restart_epochs(self.settings["train.epochs"]) / self.curve[-1]["epoch"]

    @property
    def whole_seconds(self) -> float:
        """What its settings take from the first step."""
        return self.earlier_seconds + self.seconds

    @cached_property
    def key(self) -> str:
        return self.planned or run_key(self.settings)

    def last_score(self, metric: str) -> float | None:
        """A complete trial's best on validation. Any other's latest, which may be of a pruning check's sample."""
        if self.validation:
            return self.validation[metric]
        scores = (point.get("validation", {}).get(metric, point.get("probe")) for point in reversed(self.curve))
        return next((score for score in scores if score is not None), None)

    def merit(self, metric: str) -> float:
        assert self.validation is not None
        return find_metric(metric).merit(self.validation[metric])


@dataclass(frozen=True)
class Variant:
    name: str
    changes: Settings
    origin: str  # a phrase on how its other settings were chosen


@dataclass(frozen=True)
class Rows:
    texts: list[str]
    labels: np.ndarray


@dataclass(frozen=True)
class StudyView:
    out: Path
    kind: Kind
    status: Status
    job: Job
    task: Task
    data: dict[str, Any]  # DataReport's fields
    trials: list[Trial]  # of an ablation: only those that its present plan asks for
    winner: Trial | None
    rows: dict[str, Rows]  # validation, and test if it has labels
    baseline: dict[str, Scores]  # TF-IDF's, by split; empty until it is known
    variants: list[Variant] = field(default_factory=list)  # the first is the reference
    swept: list[str] = field(default_factory=list)  # the one or two keys of a sweep
    frozen: dict[str, Scores] = field(default_factory=dict)  # as `baseline`, of the frozen encoder
    average: dict[str, Any] | None = None  # `trials` and `validation`, if the saved model is the mean of several
    refit: bool = False  # whether the saved model has since learnt from the validation rows too
    tuning: list[Trial] = field(default_factory=list)  # the variants' own searches, which `trials` leaves out

    @property
    def every_trial(self) -> list[Trial]:
        return sorted([*self.tuning, *self.trials], key=lambda trial: trial.number)

    def overlap(self, split: str) -> float:
        return fold_overlap(self.job.data.folds) if self.job.data.folds and split == "validation" else 1.0

    def baselines(self, split: str) -> dict[str, Scores]:
        """Those that are known on this split, by name."""
        named = {self.task.baseline_name: self.baseline, FROZEN: self.frozen}
        return {name: scores[split] for name, scores in named.items() if split in scores}

    def best_baseline(self, split: str, metric: str) -> tuple[str, float] | None:
        scores = [(name, each[metric]) for name, each in self.baselines(split).items() if metric in each]
        return max(scores, key=lambda pair: find_metric(metric).merit(pair[1]), default=None)

    def predictions(self, trial: Trial, split: str) -> np.ndarray | None:
        """Stored predictions, a row for each of `rows[split]`.

        Every complete trial of an ablation has both splits. In a search only the winner is sure to have
        validation, and it has test once the search has finished: the saved model's, which may be an average.
        """
        return _stored(prediction_path(self.out, trial.number, split))

    def rival_predictions(self, rival: Rival, split: str) -> np.ndarray | None:
        """None in a study of 0.1.0, which kept only scores."""
        return _stored(prediction_path(self.out, rival, split))


def fold_overlap(folds: int) -> float:
    """What a variance over rows is multiplied by, as folds share their training rows (Nadeau and Bengio)."""
    return (2 * folds - 1) / (folds - 1)


def _stored(path: Path) -> np.ndarray | None:
    return np.load(path) if path.exists() else None


def prediction_path(out: Path, whose: int | Rival, split: str) -> Path:
    return out / ("rivals" if isinstance(whose, str) else "predictions") / f"{whose}-{split}.npy"


def placeless(settings: Settings) -> Settings:
    """Settings without the locations of files, which may move. Their contents are fingerprinted apart."""
    arch, encoder = settings["model.arch"], Path(settings["model.encoder"])
    name = encoder.resolve().name if encoder.is_dir() or encoder.is_absolute() else settings["model.encoder"]
    return settings | {"model.arch": Path(arch).name, "model.encoder": name}


def refuse_namesakes(locations: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for location in locations:
        if (other := seen.setdefault(Path(location).name, location)) != location:
            raise UserError(
                f"'{other}' and '{location}' have the same name, and a study knows heads and encoder folders by name "
                "so that they can move. Rename one."
            )


def run_key(settings: Settings) -> str:
    """Equal for two trials that would train alike."""
    return hashlib.sha256(json.dumps(for_digest(placeless(settings)), sort_keys=True).encode()).hexdigest()[:16]


def best_of(trials: Iterable[Trial], metric: str) -> Trial | None:
    complete = (trial for trial in trials if trial.state == "complete")
    return max(complete, key=lambda trial: (trial.merit(metric), -trial.number), default=None)


def in_plan(trials: list[Trial], runs: dict[str, Variant]) -> list[Trial]:
    """An ablation's trials, matched by settings: a renamed variant keeps its runs, and a changed one does not."""

    def renamed(trial: Trial, variant: Variant) -> Trial:
        return replace(trial, variant=variant.name, params=trial.params if trial.planned else variant.changes)

    matched = ((trial, runs[trial.key]) for trial in trials if trial.key in runs)
    return [trial if trial.variant == variant.name else renamed(trial, variant) for trial, variant in matched]
