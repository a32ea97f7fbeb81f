"""`msdf tune`: which trials a search runs, extends, repeats and averages."""

from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
import optuna

from msdf.config.base import Settings
from msdf.config.request import Request, for_digest
from msdf.config.schema import TRIALS_BY_TIME, USUAL_TRIALS
from msdf.search.dimensions import Dimension
from msdf.search.lineage import earlier_trials
from msdf.search.sampler import draw_untried, past_trial
from msdf.search.searcher import KEYS_THAT_MATTER, Searcher, trial_settings
from msdf.search.space import Space, suggest
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import is_small_data
from msdf.search.view import Trial, placeless, run_key
from msdf.tasks.task import find_metric

_CLOSE = 0.01  # to the winner's score
_SAME_START = ("model.dropout", "model.num_heads", "model.fusion_init", "model.alpha")
_EARLIER_OPENINGS = 3


def _searched(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.confirms is None]


def _start_of(trial: Trial) -> Settings:
    """The settings that decide which weights a trial has, and their first values."""
    settings = for_digest(placeless(trial.settings))
    return {key: value for key, value in settings.items() if key.startswith("model.") and key not in _SAME_START}


class Search(Searcher):
    """Known recipes first, then Optuna's samples, then the best few again on fresh seeds."""

    kind = "tune"

    def __init__(self, request: Request, tokenized: TokenizedData, written: dict[str, Dimension]) -> None:
        super().__init__(request, tokenized)
        self.config = request.job.search
        self.space = Space(written, request, tokenized)
        self.first = self.space.job(self.space.priors[0])
        self.archs = self.space.archs
        self.trials = self.space.most_trials(self.config.trials)
        self._finishes = tokenized.corpus.folds is None  # otherwise no unseen rows are left to judge a changed model
        chosen = {key for key, value in request.given.items() if value is not None} | self.space.dimensions.keys()
        # Merged weights cannot give back their adapters.
        is_settled = chosen & {"train.epochs", "train.restarts", "train.patience", "train.lora_rank"}
        may_extend = self.config.extend and self._finishes
        self.extends = may_extend and not (is_settled or self.config.confirm_top or self.space.can_repeat)
        moves = self.policy.moves if request.origin.recipes > 1 else ()
        self.openings = self.space.priors + self.space.near_recipe(moves, KEYS_THAT_MATTER)
        if self.config.start_from:
            self.earlier = request.origin.earlier or earlier_trials(self.config.start_from)
            complete = [each["params"] for each in self.earlier if each["rank"] is not None]
            best, *others = (self.space.nearest(params)[0] for params in complete[:_EARLIER_OPENINGS])
            points = [best, *self.space.priors, *others]
            self.openings = [point for place, point in enumerate(points) if point not in points[:place]]
        self.by_time = self.config.minutes is not None and self.trials == TRIALS_BY_TIME
        self.budget = self.trials + min(self.config.confirm_top, self.trials) * self.config.confirm_seeds

    def propose(self, storage: Storage) -> Trial | None:
        trials = storage.trials
        searched = _searched(trials)
        if len(searched) < self.trials:
            return self._sample(storage, searched)
        if any(trial.state == "running" for trial in searched) or not (owed := self._reruns_owed(trials)):
            return None
        original, seed = owed[0]
        handle = storage.ask(original.params)
        self._draw(handle)
        settings = original.settings | {"train.seed": seed}
        return storage.describe(handle.number, params=original.params, settings=settings, confirms=original.number)

    def unproposed(self, trials: list[Trial]) -> int:
        searched = _searched(trials)
        if len(searched) < self.trials or any(trial.state == "running" for trial in searched):
            return self.budget - min(len(searched), self.trials)
        return len(self._reruns_owed(trials))

    def rungs(self, trial: Trial) -> tuple[int, ...]:
        return self.policy.rungs if self.config.prune and trial.is_sampled else ()

    def only_reruns_left(self, trials: list[Trial]) -> bool:
        return len(_searched(trials)) >= self.trials

    def to_extend(self, trials: list[Trial], is_last_call: bool) -> Trial | None:
        """The leader, once it has held out against the opening trials. An extension that leads is extended in turn."""
        ended = sum(trial.state != "running" for trial in trials)
        if not (self.extends and self.unproposed(trials) and (is_last_call or ended >= self.policy.random_trials)):
            return None
        extended = {trial.continues for trial in trials}
        leaders = self._ranked(trials)[: max(self.config.average, 1) if is_last_call else 1]
        return next((trial for trial in leaders if trial.number not in extended), None)

    def extend(self, storage: Storage, trial: Trial) -> Trial:
        key, restarts = "train.restarts", trial.settings.get("train.restarts", 0) + 1
        self._draw(handle := storage.ask(params := trial.params | {key: restarts}))
        handle.suggest_int(key, restarts, restarts)
        past = {"continues": trial.number, "curve": trial.curve, "earlier_seconds": trial.whole_seconds}
        return storage.describe(handle.number, params=params, settings=trial.settings | {key: restarts}, **past)

    def winner(self, trials: list[Trial]) -> Trial | None:
        """The best trial; or the best rerun of the finalist whose reruns, all done, are best on average."""
        groups = [
            [trial for trial in trials if trial.confirms == finalist.number and trial.state == "complete"]
            for finalist in self._finalists(trials)
        ]
        # A finalist with a failed rerun cannot win.
        groups = [runs for runs in groups if len(runs) >= self.config.confirm_seeds]
        if self.unproposed(trials) or any(trial.state == "running" for trial in trials) or not groups:
            return self.best_of(_searched(trials))
        return self.best_of(max(groups, key=lambda runs: fmean(run.merit(self.metric) for run in runs)))

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        origins = {trial.confirms for trial in trials}
        leaders = (self.best_of(trial for trial in trials if trial.confirms == origin) for origin in origins)
        return {trial.number for trial in [*leaders, *self._leaders(trials)] if trial}

    def to_average(self, trials: list[Trial]) -> list[Trial]:
        """Leaders that began from the same weights, and that validation cannot tell from the winner."""
        if not (leaders := self._leaders(trials)):
            return []
        task, rows = self.tokenized.corpus.task, len(self.tokenized.corpus.validation)
        margin = _CLOSE * task.unit(self.metric) + task.noise_margin(self.metric, rows)
        least = leaders[0].merit(self.metric) - margin
        return [t for t in leaders if _start_of(t) == _start_of(leaders[0]) and t.merit(self.metric) >= least]

    def wants_refit(self, trains_here: bool) -> bool:
        if self.config.refit is not None or not self._finishes:
            return bool(self.config.refit) and self._finishes
        corpus, is_thinned = self.tokenized.corpus, self.first.train.imbalance or self.first.train.rows
        return trains_here and corpus.has_labelled_test and is_small_data(corpus) and not is_thinned

    def _leaders(self, trials: list[Trial]) -> list[Trial]:
        return [] if self.config.confirm_top or not self._finishes else self._ranked(trials)[: self.config.average]

    def useful_groups(self) -> int:
        trials = USUAL_TRIALS if self.by_time else self.trials
        return max(trials // 4, min(trials, 2))  # later trials must have earlier ones to learn from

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

    def _sample(self, storage: Storage, searched: list[Trial]) -> Trial:
        storage.study.sampler = self.policy.sampler(self.request.job.seed, len(searched))
        drawn = sum(trial.is_sampled for trial in searched)
        handle = storage.ask(self.openings[drawn] if drawn < len(self.openings) else self._untried(storage, searched))
        return self.describe(storage, handle.number, self.space, self._draw(handle))

    def _draw(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, distribution: suggest(handle, key, distribution))

    def _untried(self, storage: Storage, searched: list[Trial]) -> Settings | None:
        """Optuna chooses on a copy of the study where it could repeat itself, or has an earlier one to learn from."""
        if not (self.space.can_repeat or self.earlier):
            return None
        copy = optuna.create_study(sampler=storage.study.sampler, direction=storage.study.direction)
        # Scores on other data cannot be compared, so the earlier trials' ranks are spread over the scores seen here.
        merits, sign = [trial.merit(self.metric) for trial in self._ranked(searched)], find_metric(self.metric).merit
        for each in self.earlier:
            value = None if each["rank"] is None else sign(float(np.quantile(merits or [0, 1], each["rank"])))
            copy.add_trial(past_trial(self.space, each["params"], value))
        for past in storage.study.get_trials(deepcopy=False):
            with suppress(ValueError):  # a first value from outside its range
                copy.add_trial(past)
        return draw_untried(self.space, copy, [trial.params for trial in searched], self.request.job.seed)

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        """The complete trials, best first. Of a trial and its extensions, only the best."""
        origins: dict[int, int] = {}
        for trial in sorted(trials, key=lambda trial: trial.number):
            origins[trial.number] = trial.number if trial.continues is None else origins[trial.continues]
        best: dict[int, Trial] = {}
        complete = [trial for trial in _searched(trials) if trial.state == "complete"]
        for trial in sorted(complete, key=lambda trial: (-trial.merit(self.metric), trial.number)):
            best.setdefault(origins[trial.number], trial)
        return list(best.values())

    def _finalists(self, trials: list[Trial]) -> list[Trial]:
        return self._ranked(trials)[: self.config.confirm_top]

    def _reruns_owed(self, trials: list[Trial]) -> list[tuple[Trial, int]]:
        reruns = (trial for trial in trials if trial.confirms is not None)
        done = {(trial.confirms, trial.seed) for trial in reruns if trial.state != "pruned"}  # pruned: out of time
        return [
            (finalist, finalist.seed + offset)
            for offset in range(1, self.config.confirm_seeds + 1)
            for finalist in self._finalists(trials)
            if (finalist.number, finalist.seed + offset) not in done
        ]
