"""Which trials a study runs: one configuration, Optuna's search, or an ablation's variants."""

import itertools
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import optuna

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import TRIALS_BY_TIME, USUAL_TRIALS, Job
from msdf.errors import UserError, within
from msdf.search.ablation_plan import read_plan
from msdf.search.dimensions import Dimension
from msdf.search.space import Space, clamp, suggest
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import is_small_data, trial_job
from msdf.search.view import Kind, Trial, Variant, best_of, in_plan, placeless, refuse_namesakes, run_key
from msdf.tasks.task import noise_margin

KEYS_THAT_MATTER = ("train.lr", "train.head_lr", "train.max_length")  # docs/performance.md
_CLOSE = 0.01  # to the winner's score
_SAME_START = ("model.dropout", "model.num_heads", "model.fusion_init", "model.alpha")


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
    policy = Policy()
    first: Job  # the first trial
    archs: list[str]  # every architecture that a trial may have
    budget: int  # trials in all

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        self.request, self.tokenized = request, tokenized
        self.metric = request.job.search.metric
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

    def only_reruns_left(self, trials: list[Trial]) -> bool:
        return False

    def to_extend(self, trials: list[Trial], is_last_call: bool) -> Trial | None:
        """A complete trial that has earned more steps. At the last call, no new trial would end in time."""
        return None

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


def _searched(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.confirms is None]


def _start_of(trial: Trial) -> Settings:
    """The settings that decide which weights a trial has, and their first values."""
    settings = placeless(trial.settings)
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
        self.trials = self.config.trials
        if self.space.can_repeat:
            points = self.space.points(self.trials)
            self.trials = min(self.trials, len(points) + sum(prior not in points for prior in self.space.priors))
        chosen = {key for key, value in request.given.items() if value is not None} | self.space.dimensions.keys()
        # Merged weights cannot give back their adapters.
        is_settled = chosen & {"train.epochs", "train.restarts", "train.patience", "train.lora_rank"}
        self.extends = self.config.extend and not (is_settled or self.config.confirm_top or self.space.can_repeat)
        moves = self.policy.moves if request.origin.recipes > 1 else ()
        self.openings = self.space.priors + self.space.near_recipe(moves, KEYS_THAT_MATTER)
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
        """A trial that is the same as this one up to its end, and then restarts its schedule."""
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
        corpus = self.tokenized.corpus
        margin = (_CLOSE + noise_margin(len(corpus.validation))) * corpus.task.unit(self.metric)
        least = leaders[0].merit(self.metric) - margin
        return [t for t in leaders if _start_of(t) == _start_of(leaders[0]) and t.merit(self.metric) >= least]

    def wants_refit(self, trains_here: bool) -> bool:
        if self.config.refit is not None:
            return self.config.refit
        corpus = self.tokenized.corpus
        return trains_here and corpus.has_labelled_test and is_small_data(corpus) and not self.first.train.imbalance

    def _leaders(self, trials: list[Trial]) -> list[Trial]:
        return [] if self.config.confirm_top else self._ranked(trials)[: self.config.average]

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
        params = self._draw(handle)
        try:
            settings = trial_settings(self.space.job(params))
        except UserError as error:  # values that are each valid, but not together
            storage.describe(handle.number, params=params, settings=trial_settings(self.first) | params)
            return storage.finish(handle.number, "failed", error=str(error))
        return storage.describe(handle.number, params=params, settings=settings)

    def _draw(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, distribution: suggest(handle, key, distribution))

    def _untried(self, storage: Storage, searched: list[Trial]) -> Settings | None:
        """Where Optuna can repeat itself, its choice is tried out on a copy of the study first."""
        if not self.space.can_repeat:
            return None
        copy = optuna.create_study(sampler=storage.study.sampler, direction=storage.study.direction)
        for past in storage.study.get_trials(deepcopy=False):
            with suppress(ValueError):  # a first value from outside its range
                copy.add_trial(past)
        tried = [trial.params for trial in searched]
        chance = optuna.samplers.RandomSampler((self.request.job.seed + len(searched)) % 2**32)
        while (params := self._draw_on_grid(copy.ask())) in tried:
            copy = optuna.create_study(sampler=chance)
        return params

    def _draw_on_grid(self, handle: optuna.Trial) -> Settings:
        return self.space.draw(lambda key, within: clamp(suggest(handle, key, within), within))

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


class Ablation(Searcher):
    """Every variant on every seed, never pruned."""

    kind = "ablate"
    keeps_all_predictions = True

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        super().__init__(request, tokenized)
        plan = read_plan(request)
        config = request.job.ablation
        if config.split == "test" and not tokenized.corpus.has_labelled_test:
            raise UserError("ablation.split=test needs a test split with labels.")
        self.plan, self.swept, self.spent_seeds, self.variants = plan, plan.swept, plan.spent_seeds, []
        jobs = {}
        for name, planned in plan.variants.items():
            with within(f"ablation.plan, variant '{name}'"):
                jobs[name] = trial_job(planned.job, tokenized, is_variant=True)
            typed = jobs[name].settings()
            self.variants.append(Variant(name, {key: typed[key] for key in planned.changed}, planned.origin))
        self.first = next(iter(jobs.values()))
        self.archs = list(dict.fromkeys(job.model.arch for job in jobs.values()))
        # Seed by seed, so that a study stopped halfway has whole pairs.
        self.runs, self._settings = {}, {}
        fresh = (seed for seed in itertools.count(self.first.train.seed or 0) if seed not in (plan.spent_seeds or ()))
        for seed in itertools.islice(fresh, config.seeds):
            for variant in self.variants:
                settings = trial_settings(jobs[variant.name]) | {"train.seed": seed}
                self._settings[key := run_key(settings)] = settings
                if (twin := self.runs.setdefault(key, variant)) is not variant:
                    for name in ("arch", "encoder"):
                        refuse_namesakes(getattr(jobs[each.name].model, name) for each in (twin, variant))
                    raise UserError(f"ablation.plan: '{twin.name}' and '{variant.name}' have the same settings.")
        self.budget = len(self.runs)

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        return in_plan(self.not_to_retry(trials), self.runs)

    def propose(self, storage: Storage) -> Trial | None:
        done = {trial.key for trial in self.relevant(storage.trials)}
        key, variant = next((key, variant) for key, variant in self.runs.items() if key not in done)
        number = storage.ask().number
        return storage.describe(number, params=variant.changes, settings=self._settings[key], variant=variant.name)

    def identity(self) -> dict[str, Any]:
        """The job's own settings: the plan may grow or change, as runs are matched to it by their settings."""
        base = self.plan.base
        if self.request.job_with(base).model.source not in self.tokenized.encoders:  # and is not worth fetching
            base = base | {"model.encoder": self.first.model.encoder, "model.revision": self.first.model.revision}
        return placeless(trial_settings(trial_job(self.request.job_with(base), self.tokenized)))

    def outline(self) -> dict[str, Any]:
        config = self.request.job.ablation
        variants = [vars(variant) for variant in self.variants]
        return {
            "variants": variants,
            "seeds": config.seeds,
            "split": config.split,
            "metric": config.metric or self.metric,
        }
