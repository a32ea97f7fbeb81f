"""`msdf ablate`: every variant on every seed, after a search of its own if it is to be tuned."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import optuna

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.errors import UserError, within
from msdf.search.ablation_plan import read_plan
from msdf.search.dimensions import read_space
from msdf.search.sampler import draw_untried, past_trial
from msdf.search.searcher import KEYS_THAT_MATTER, Searcher, trial_settings
from msdf.search.space import Space
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import trial_job
from msdf.search.view import Trial, Variant, in_plan, placeless, refuse_namesakes, run_key
from msdf.tasks.task import find_metric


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
        if (config.margin or 0) >= 0.5 and find_metric(request.job.verdict_metric).percent:
            raise UserError(f"ablation.margin is {config.margin:g}, but scores are fractions: one point is 0.01.")
        self.jobs, self.runs = jobs, {}
        self._plan_runs()
        self.budget = len(self.runs)

    def _seeds(self, spent: Iterable[int] = ()) -> list[int]:
        used = {*spent, *(self.spent_seeds or ())}
        fresh = (seed for seed in itertools.count(self.first.train.seed or 0) if seed not in used)
        return list(itertools.islice(fresh, self.request.job.ablation.seeds))

    def _plan_runs(self) -> None:
        """Seed by seed, so that a study stopped halfway has whole pairs."""
        self._settings = {}
        for seed, variant in itertools.product(self._seeds(), self.variants):
            settings = trial_settings(self.jobs[variant.name]) | {"train.seed": seed}
            self._settings[self._add_run(run_key(settings), variant)] = settings

    def _add_run(self, key: str, variant: Variant) -> str:
        if (twin := self.runs.setdefault(key, variant)) is not variant:
            for name in ("arch", "encoder"):
                refuse_namesakes(getattr(self.jobs[each.name].model, name) for each in (twin, variant))
            raise UserError(f"ablation.plan: '{twin.name}' and '{variant.name}' have the same settings.")
        return key

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        return in_plan(self.not_to_retry(trials), self.runs)

    def propose(self, storage: Storage) -> Trial | None:
        done = {trial.key for trial in self.relevant(storage.trials)}
        key, variant = next((key, variant) for key, variant in self.runs.items() if key not in done)
        number = storage.ask().number
        return storage.describe(number, params=variant.changes, settings=self._settings[key], variant=variant.name)

    def winner(self, trials: list[Trial]) -> Trial | None:
        return self.best_of(trial for trial in trials if not trial.tuning)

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
            "tune": config.tune,
            "split": config.split,
            "metric": self.request.job.verdict_metric,
        }


class TunedAblation(Ablation):
    """Each variant first gets a search of its own, with the same budget, sampler and seed as the others."""

    def _plan_runs(self) -> None:
        """A run's settings are not known yet, so its key is made from what decides them."""
        budget, seed = self.request.job.ablation.tune, self.first.train.seed or 0
        self.spaces = {variant.name: self._space_of(variant.name) for variant in self.variants}
        self.variants = [replace(each, origin=f"its own search, from {each.origin}") for each in self.variants]
        stems = {
            name: run_key(trial_settings(self.jobs[name]) | {"search.space": space.describe()})
            for name, space in self.spaces.items()
        }
        tries = {name: space.most_trials(budget) for name, space in self.spaces.items()}
        for place, variant in itertools.product(range(budget), self.variants):
            if place < tries[variant.name]:
                self._add_run(f"{stems[variant.name]}-trial-{place}", variant)
        self._seed_of = {
            self._add_run(f"{stems[variant.name]}-best-of-{tries[variant.name]}-seed-{fresh}", variant): fresh
            for fresh, variant in itertools.product(self._seeds([seed]), self.variants)
        }

    def _space_of(self, name: str) -> Space:
        request = self.plan.variants[name].request
        with within(f"ablation.tune, variant '{name}'"):
            return Space(read_space(request, self.archs), request, self.tokenized, is_variant=True)

    def propose(self, storage: Storage) -> Trial | None:
        """A variant's seeds wait for the end of its own search, and for no other's."""
        trials = self.relevant(storage.trials)
        begun = {trial.key for trial in trials}
        searching = {trial.variant for trial in trials if trial.tuning and trial.state == "running"}
        for key, variant in self.runs.items():
            if key in begun or (key in self._seed_of and variant.name in searching):
                continue
            own, space = [trial for trial in trials if trial.variant == variant.name], self.spaces[variant.name]
            tries, fields = [trial for trial in own if trial.tuning], {"variant": variant.name, "planned": key}
            if key not in self._seed_of:
                params = self._sample(space, tries)
                return self.describe(storage, storage.ask().number, space, params, tuning=True, **fields)
            # An earlier seed's choice stands, even if a failed trial has since been made good.
            chosen = next((trial for trial in own if not trial.tuning), None) or self.best_of(tries)
            params = chosen.params if chosen else space.priors[0]
            settings = trial_settings(space.job(params)) | {"train.seed": self._seed_of[key]}
            return storage.describe(storage.ask().number, params=params, settings=settings, **fields)
        return None

    def rungs(self, trial: Trial) -> tuple[int, ...]:
        return self.policy.rungs if trial.tuning and self.request.job.search.prune else ()

    def should_prune(self, storage: Storage, number: int, rung: int, score: float) -> bool:
        """Only against the same variant's trials, or a weak variant would get a weak search."""
        trials = {trial.number: trial for trial in self.relevant(storage.trials)}
        trial = trials[number]
        space, tries = self.spaces[trial.variant or ""], [t for t in trials.values() if t.variant == trial.variant]
        rungs = {at: merit for at, merit in self._rung_merits(trial).items() if at < rung}
        present = past_trial(space, trial.params, None, rungs | {rung: find_metric(self.metric).merit(score)})
        return self.policy.pruner().prune(self._study(space, tries), present)

    def _sample(self, space: Space, tries: list[Trial]) -> Settings:
        tried, seed = [trial.params for trial in tries], self.request.job.seed
        if untried := [prior for prior in space.priors if prior not in tried]:
            return untried[0]
        study = self._study(space, tries)
        study.sampler = self.policy.sampler(seed, len(tries))
        moves = space.near_recipe(self.policy.moves, KEYS_THAT_MATTER)
        for move in [move for move in moves if not any(move.items() <= params.items() for params in tried)][:1]:
            study.enqueue_trial(move)
        return draw_untried(space, study, tried, seed)

    def _study(self, space: Space, trials: list[Trial]) -> optuna.Study:
        study = optuna.create_study(direction="maximize")
        for trial in trials:
            if trial.tuning and trial.state in ("complete", "pruned"):
                merit = trial.merit(self.metric) if trial.state == "complete" else None
                study.add_trial(past_trial(space, trial.params, merit, self._rung_merits(trial)))
        return study

    def _rung_merits(self, trial: Trial) -> dict[int, float]:
        merit = find_metric(self.metric).merit
        return {point["percent"]: merit(point["probe"]) for point in trial.curve if "probe" in point}
