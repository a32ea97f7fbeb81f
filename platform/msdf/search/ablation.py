"""An ablation: every variant on every seed, never pruned."""

import itertools
from typing import Any

from msdf.config.request import Request
from msdf.errors import UserError, within
from msdf.search.ablation_plan import read_plan
from msdf.search.searcher import Searcher, trial_settings
from msdf.search.storage import Storage
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import trial_job
from msdf.search.view import Trial, Variant, in_plan, placeless, refuse_namesakes, run_key


class Ablation(Searcher):
    kind = "ablate"
    keeps_all_predictions = True

    def __init__(self, request: Request, tokenized: TokenizedData) -> None:
        super().__init__(request, tokenized)
        plan = read_plan(request)
        config, test = request.job.ablation, tokenized.corpus.test
        if config.split == "test" and (test is None or test.labels is None):
            raise UserError("ablation.split=test needs a test split with labels.")
        self.plan, self.swept, self.spent_seeds, self.variants = plan, plan.swept, plan.spent_seeds, []
        jobs = {}
        for name, planned in plan.variants.items():
            with within(f"ablation.plan, variant '{name}'"):
                jobs[name] = trial_job(planned.job, tokenized)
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

    def propose(self, record: Storage) -> Trial | None:
        done = {trial.key for trial in self.relevant(record.trials)}
        key, variant = next((key, variant) for key, variant in self.runs.items() if key not in done)
        number = record.ask().number
        return record.describe(number, params=variant.changes, settings=self._settings[key], variant=variant.name)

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
