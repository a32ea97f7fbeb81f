"""A search: known recipes first, then Optuna's samples, then the best few again on fresh seeds."""

from contextlib import suppress
from statistics import fmean
from typing import Any

import optuna

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.errors import UserError
from msdf.search.dimensions import Dimension
from msdf.search.searcher import Searcher, trial_settings
from msdf.search.space import Space, clamp, suggest
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.view import Trial, run_key


def _searched(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.confirms is None]


class Search(Searcher):
    kind = "tune"

    def __init__(self, request: Request, tokenized: TokenizedData, written: dict[str, Dimension]) -> None:
        super().__init__(request, tokenized)
        self.config = request.job.search
        self.space = Space(written, request, tokenized)
        self.first = self.space.job(self.space.priors[0])
        self.archs = self.space.archs
        self.trials = self.config.trials
        if self.space.can_repeat:
            points = self.space.points(self.trials)
            self.trials = min(self.trials, len(points) + sum(prior not in points for prior in self.space.priors))
        self.budget = self.trials + min(self.config.confirm_top, self.trials) * self.config.confirm_seeds

    def propose(self, record: Storage) -> Trial | None:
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
        # A finalist that failed on some seeds is not judged by the others alone.
        groups = [runs for runs in groups if len(runs) >= self.config.confirm_seeds]
        if self.unproposed(trials) or any(trial.state == "running" for trial in trials) or not groups:
            return self.best_of(_searched(trials))
        return self.best_of(max(groups, key=lambda runs: fmean(run.merit(self.metric) for run in runs)))

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        origins = {trial.confirms for trial in trials}
        leaders = (self.best_of(trial for trial in trials if trial.confirms == origin) for origin in origins)
        return {trial.number for trial in leaders if trial}

    def useful_slots(self) -> int:
        return max(self.trials // 4, min(self.trials, 2))  # later trials must have earlier ones to learn from

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | {"search.space": self.space.describe()}
        if len(structures := self.space.structures()) > 1:  # a fixed key may matter to none but the later ones
            keys = [run_key(trial_settings(self.space.job(structure))) for structure in structures]
            identity["the digest of each architecture's and encoder's settings"] = ", ".join(key[:6] for key in keys)
        return identity

    def outline(self) -> dict[str, Any]:
        space = self.space
        return {
            "searched": space.describe(),
            "start": space.start,
            "pinned": space.pinned,
            "minutes": self.config.minutes,
        }

    def _sample(self, record: Storage, searched: list[Trial]) -> Trial:
        record.study.sampler = self.policy.sampler(self.request.job.seed, len(searched))
        is_prior = len(searched) < len(self.space.priors)
        handle = record.ask(self.space.priors[len(searched)] if is_prior else self._untried(record, searched))
        params = self._draw(handle)
        try:
            settings = trial_settings(self.space.job(params))
        except UserError as error:  # values that are each valid, but not together
            record.describe(handle.number, params=params, settings=trial_settings(self.first) | params)
            return record.finish(handle.number, "failed", error=str(error))
        return record.describe(handle.number, params=params, settings=settings)

    def _draw(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, distribution: suggest(handle, key, distribution))

    def _untried(self, record: Storage, searched: list[Trial]) -> Settings | None:
        """Where Optuna can repeat itself, its choice is tried out on a copy of the study first."""
        if not self.space.can_repeat:
            return None
        copy = optuna.create_study(sampler=record.study.sampler, direction=record.study.direction)
        for past in record.study.get_trials(deepcopy=False):
            with suppress(ValueError):  # a first value from outside its range
                copy.add_trial(past)
        tried = [trial.params for trial in searched]
        chance = optuna.samplers.RandomSampler((self.request.job.seed + len(searched)) % 2**32)
        while (params := self._draw_on_grid(copy.ask())) in tried:
            copy = optuna.create_study(sampler=chance)
        return params

    def _draw_on_grid(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, within: clamp(suggest(handle, key, within), within))

    def _finalists(self, trials: list[Trial]) -> list[Trial]:
        complete = [trial for trial in _searched(trials) if trial.state == "complete"]
        return sorted(complete, key=lambda trial: -trial.merit(self.metric))[: self.config.confirm_top]

    def _reruns_owed(self, trials: list[Trial]) -> list[tuple[Trial, int]]:
        reruns = (trial for trial in trials if trial.confirms is not None)
        done = {(trial.confirms, trial.seed) for trial in reruns if trial.state != "pruned"}  # pruned: out of time
        return [
            (finalist, finalist.seed + offset)
            for offset in range(1, self.config.confirm_seeds + 1)
            for finalist in self._finalists(trials)
            if (finalist.number, finalist.seed + offset) not in done
        ]
