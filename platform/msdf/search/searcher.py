"""Who proposes a study's trials. `train`, `tune` and `ablate` differ in nothing else."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import Job
from msdf.search.policy import Policy
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import trial_job
from msdf.search.view import Kind, Trial, Variant, best_of, placeless


class Searcher(ABC):
    kind: ClassVar[Kind]
    keeps_all_predictions: ClassVar[bool] = False
    variants: list[Variant] = []  # noqa: RUF012
    runs: dict[str, Variant] = {}  # noqa: RUF012
    swept: list[str] = []  # noqa: RUF012
    spent_seeds: list[int] | None = None  # see Origin
    policy = Policy()
    first: Job  # the first trial
    archs: list[str]  # every architecture that a trial may have
    budget: int  # trials in all

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        self.request, self.tokenized = request, tokenized
        self.metric = request.job.search.metric
        self._began = time.time()

    @abstractmethod
    def propose(self, record: Storage) -> Trial | None:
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

    def probes(self, trial: Trial) -> tuple[int, ...]:
        return ()

    def winner(self, trials: list[Trial]) -> Trial | None:
        return self.best_of(trials)

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        """The trials whose weights may yet be needed."""
        return {trial.number for trial in [self.winner(trials)] if trial}

    def useful_slots(self) -> int:
        """How many trials are worth running at once when they share the same cores."""
        return self.budget

    def identity(self) -> dict[str, Any]:
        """What else must stay the same for more trials to be comparable with the recorded ones."""
        return placeless(trial_settings(self.first))

    def outline(self) -> dict[str, Any]:
        """This searcher's part of the plan that `msdf check` shows."""
        return {}

    def best_of(self, trials: Iterable[Trial]) -> Trial | None:
        return best_of(trials, self.metric)


def trial_settings(job: Job) -> Settings:
    return job.settings("model", "train")


class Single(Searcher):
    kind = "train"

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        super().__init__(request, tokenized)
        self.first = trial_job(request.job, tokenized)
        self.archs, self.budget = [self.first.model.arch], 1

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        return self.not_to_retry(trials)

    def propose(self, record: Storage) -> Trial | None:
        return record.describe(record.ask().number, params={}, settings=trial_settings(self.first))
