"""Which trials a study runs. This has what all commands share, and `msdf train`'s one configuration."""

import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import optuna

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import Job
from msdf.errors import UserError
from msdf.search.space import Space
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import trial_job
from msdf.search.view import Kind, Trial, Variant, best_of, placeless

KEYS_THAT_MATTER = ("train.lr", "train.head_lr", "train.max_length")  # docs/performance.md


@dataclass(frozen=True)
class Policy:
    """How a search samples and prunes."""

    rungs: tuple[int, ...] = (15, 33, 66)  # percents of a trial's steps; sooner, slow starters look like losers
    kept_percent: float = 25  # a trial goes on while it is among this best part of the complete ones
    random_trials: int = 5
    # After the recipe, these multiply one rate at a time. Only the keys that matter less are then drawn at random.
    moves: tuple[tuple[str, float], ...] = (("train.lr", 2.0), ("train.head_lr", 2.5), ("train.lr", 0.5))

    def sampler(self, seed: int, number: int) -> optuna.samplers.BaseSampler:
        """Seeded for each trial, so that a resumed study does not draw its first points again."""
        state = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            return optuna.samplers.TPESampler(
                n_startup_trials=self.random_trials, multivariate=True, group=True, seed=state
            )

    def pruner(self) -> optuna.pruners.BasePruner:
        return optuna.pruners.PercentilePruner(self.kept_percent, n_startup_trials=1)


class Searcher(ABC):
    """Proposes a study's trials. `train`, `tune` and `ablate` differ in nothing else."""

    kind: ClassVar[Kind]
    keeps_all_predictions: ClassVar[bool] = False
    by_time = False  # whether minutes are its only budget
    extends = False  # whether it gives its leaders more steps
    variants: list[Variant] = []  # noqa: RUF012
    runs: dict[str, Variant] = {}  # noqa: RUF012
    swept: list[str] = []  # noqa: RUF012
    spent_seeds: list[int] | None = None  # see Origin
    earlier: list[dict[str, Any]] = []  # noqa: RUF012 - see Origin
    spaces: dict[str, Space] = {}  # noqa: RUF012 - of the variants that are tuned
    policy = Policy()
    first: Job  # the first trial
    archs: list[str]  # every architecture that a trial may have
    budget: int  # trials in all

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        self.request, self.tokenized = request, tokenized
        self.metric = request.job.metric
        self._began = time.time()

    @abstractmethod
    def propose(self, storage: Storage) -> Trial | None:
        """Describe one more trial in the record; None if there is none to start now."""

    def unproposed(self, trials: list[Trial]) -> int:
        return max(self.budget - len(self.relevant(trials)), 0)

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        """The recorded trials that count towards this command's budget."""
        return trials

    def not_to_retry(self, trials: list[Trial]) -> list[Trial]:
        """Without those that failed under an earlier command, unless they diverged: they would do so again."""
        return [
            trial
            for trial in trials
            if trial.state != "failed" or trial.started > self._began or str(trial.error).startswith("Diverged")
        ]

    def rungs(self, trial: Trial) -> tuple[int, ...]:
        return ()

    def should_prune(self, storage: Storage, number: int, rung: int, score: float) -> bool:
        return storage.should_prune(number, rung, score)

    def only_reruns_left(self, trials: list[Trial]) -> bool:
        return False

    def to_extend(self, trials: list[Trial], is_last_call: bool) -> Trial | None:
        """A complete trial that has earned more steps. At the last call, no new trial would end in time."""
        return None

    def extend(self, storage: Storage, trial: Trial) -> Trial:
        """A trial that is the same as this one up to its end, and then restarts its schedule."""
        raise NotImplementedError

    def winner(self, trials: list[Trial]) -> Trial | None:
        return self.best_of(trials)

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        """The trials whose weights may yet be needed."""
        return {trial.number for trial in [self.winner(trials)] if trial}

    def to_average(self, trials: list[Trial]) -> list[Trial]:
        """The trials whose weights may be averaged with the winner's, that one first."""
        return []

    def wants_refit(self, trains_here: bool) -> bool:
        """Whether to train the winner again with the validation rows. The driver does that itself."""
        return False

    def useful_groups(self) -> int:
        """How many trials are worth running at once when they share the same cores."""
        return self.budget

    def identity(self) -> dict[str, Any]:
        """What else must stay the same for more trials to be comparable with the recorded ones."""
        return placeless(trial_settings(self.first))

    def outline(self) -> dict[str, Any]:
        """This searcher's part of the plan that `msdf check` shows."""
        return {}

    def present_settings(self, trial: Trial) -> Settings:
        """A head's file or an encoder's folder may have moved since the trial began. A study knows them by name."""
        folders = filter(os.path.isdir, (view.encoder.choice.encoder for view in self.tokenized.encoders.values()))
        by_name = {Path(location).name: location for location in [*self.archs, *folders]}
        stored = {key: trial.settings[key] for key in ("model.arch", "model.encoder")}
        return trial.settings | {
            key: by_name.get(Path(was).name, was) for key, was in stored.items() if os.path.isabs(was)
        }

    def describe(self, storage: Storage, number: int, space: Space, params: Settings, **fields: Any) -> Trial:
        """Records the trial that has these values of a space."""
        try:
            settings = trial_settings(space.job(params)) | {"train.seed": self.first.train.seed}
        except UserError as error:  # values that are each valid, but not together
            storage.describe(number, params=params, settings=trial_settings(self.first) | params, **fields)
            return storage.finish(number, "failed", error=str(error))
        return storage.describe(number, params=params, settings=settings, **fields)

    def best_of(self, trials: Iterable[Trial]) -> Trial | None:
        return best_of(trials, self.metric)


def trial_settings(job: Job) -> Settings:
    return job.settings("model", "train")


class Single(Searcher):
    """One configuration."""

    kind = "train"

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        super().__init__(request, tokenized)
        self.first = trial_job(request.job, tokenized)
        self.archs, self.budget = [self.first.model.arch], 1

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        return self.not_to_retry(trials)

    def propose(self, storage: Storage) -> Trial | None:
        return storage.describe(storage.ask().number, params={}, settings=trial_settings(self.first))
