"""A search: known recipes first, then Optuna's samples, then the best few again on fresh seeds."""

from statistics import fmean
from typing import Any

import numpy as np
import optuna

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.errors import UserError
from msdf.study.dimensions import Dimension
from msdf.study.distributions import suggest
from msdf.study.materials import Materials
from msdf.study.proposer import Proposer, trial_settings
from msdf.study.record import Record
from msdf.study.resolve import resolve
from msdf.study.space import Space
from msdf.study.view import Trial


def _searched(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.confirms is None]


class Search(Proposer):
    kind = "tune"

    def __init__(self, request: Request, materials: Materials, written: dict[str, Dimension]) -> None:
        super().__init__(request, materials)
        self.config = request.job.search
        self.space = Space(written, request, materials)
        self.grid = self.space.grid()
        self.first = resolve(self.space.fixed | self.space.priors[0], materials)
        self.archs = self.space.choices.get("model.arch", [self.first.model.arch])
        distinct = self.grid and len(self.grid) + sum(prior not in self.grid for prior in self.space.priors)
        self.trials = min(self.config.trials, distinct or self.config.trials)
        self.budget = self.trials + min(self.config.confirm_top, self.trials) * self.config.confirm_seeds

    def propose(self, record: Record) -> Trial | None:
        trials = record.trials
        searched = _searched(trials)
        if len(searched) < self.trials:
            return self._sample(record, searched)
        if any(trial.state == "running" for trial in searched) or not (owed := self._reruns_owed(trials)):
            return None
        original, seed = owed[0]
        handle = record.ask(original.params)
        self._draw(handle)
        settings = original.settings | {"train.seed": seed}
        return record.describe(handle.number, params=original.params, settings=settings, confirms=original.number)

    def unproposed(self, trials: list[Trial]) -> int:
        searched = _searched(trials)
        if len(searched) < self.trials or any(trial.state == "running" for trial in searched):
            return self.budget - min(len(searched), self.trials)
        return len(self._reruns_owed(trials))

    def probes(self, trial: Trial) -> tuple[int, ...]:
        return self.policy.probes if self.config.prune and trial.confirms is None else ()

    def winner(self, trials: list[Trial]) -> Trial | None:
        """The best trial; or the best rerun of the finalist whose reruns, all done, are best on average."""
        groups = [
            [trial for trial in trials if trial.confirms == finalist.number and trial.state == "complete"]
            for finalist in self._finalists(trials)
        ]
        if self.unproposed(trials) or any(trial.state == "running" for trial in trials) or not any(groups):
            return self.best_of(_searched(trials))
        return self.best_of(max(filter(None, groups), key=lambda runs: fmean(run.merit(self.metric) for run in runs)))

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        origins = {trial.confirms for trial in trials}
        leaders = (self.best_of(trial for trial in trials if trial.confirms == origin) for origin in origins)
        return {trial.number for trial in leaders if trial}

    def useful_slots(self) -> int:
        return max(self.trials // 4, min(self.trials, 2))  # later trials must have earlier ones to learn from

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"search.space": self.space.describe()}

    def outline(self) -> dict[str, Any]:
        return {"searched": self.space.describe(), "pinned": self.space.pinned}

    def _sample(self, record: Record, searched: list[Trial]) -> Trial:
        record.study.sampler = self.policy.sampler(self.request.job.seed, len(searched))
        is_prior = len(searched) < len(self.space.priors)
        handle = record.ask(self.space.priors[len(searched)] if is_prior else self._untried(record, searched))
        params = self._draw(handle)
        try:
            settings = trial_settings(resolve(self.space.fixed | params, self.materials))
        except UserError as error:  # values that are each valid, but not together
            record.describe(handle.number, params=params, settings=trial_settings(self.first) | params)
            return record.finish(handle.number, "failed", error=str(error))
        return record.describe(handle.number, params=params, settings=settings)

    def _draw(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, distribution: suggest(handle, key, distribution))

    def _untried(self, record: Record, searched: list[Trial]) -> Settings | None:
        """In a finite space Optuna repeats itself, so its choice is tried out on a copy of the study first."""
        if self.grid is None:
            return None
        copy = optuna.create_study(sampler=record.study.sampler, direction=record.study.direction)
        copy.add_trials(record.study.get_trials(deepcopy=False))
        tried = [trial.params for trial in searched]
        if (params := self._draw(copy.ask())) not in tried:
            return params
        left = [point for point in self.grid if point not in tried]
        return left[np.random.default_rng([self.request.job.seed, len(searched)]).integers(len(left))]

    def _finalists(self, trials: list[Trial]) -> list[Trial]:
        complete = [trial for trial in _searched(trials) if trial.state == "complete"]
        return sorted(complete, key=lambda trial: -trial.merit(self.metric))[: self.config.confirm_top]

    def _reruns_owed(self, trials: list[Trial]) -> list[tuple[Trial, int]]:
        done = {(trial.confirms, trial.seed) for trial in trials if trial.confirms is not None}
        return [
            (finalist, finalist.seed + offset)
            for offset in range(1, self.config.confirm_seeds + 1)
            for finalist in self._finalists(trials)
            if (finalist.number, finalist.seed + offset) not in done
        ]
