"""An ablation: every variant on every seed, never pruned."""

from pathlib import Path
from typing import Any

from msdf.config.architectures import ScratchOptions, options_class
from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import ModelConfig
from msdf.config.validation import arch_of
from msdf.errors import UserError
from msdf.files import read_json
from msdf.study.ablation_plan import AblationPlan
from msdf.study.materials import Materials
from msdf.study.proposer import Proposer, trial_settings
from msdf.study.record import Record
from msdf.study.resolve import RECIPE_KEYS, resolve
from msdf.study.view import Trial, Variant, in_plan, placeless, run_key


def _best_settings(out: str) -> Settings:
    path = Path(out) / "summary.json"
    summary = read_json(path) if path.is_file() else {}
    if summary.get("status") != "finished":
        raise UserError(f"ablation.start_from: '{out}' is not the folder of a finished study.")
    return {key: value for key, value in summary["best"]["settings"].items() if key != "train.seed"}


class Ablation(Proposer):
    kind = "ablate"
    keeps_all_predictions = True

    def __init__(self, request: Request, materials: Materials, plan: AblationPlan) -> None:
        super().__init__(request, materials)
        config, test = request.job.ablation, materials.corpus.test
        if config.split == "test" and (test is None or test.labels is None):
            raise UserError("ablation.split=test needs a test split with labels.")
        self.plan, self.swept, self.variants = plan, plan.swept, []
        self.found = _best_settings(config.start_from) if config.start_from else {}
        jobs = {}
        for name, changes in plan.variants.items():
            settings, origin = self._settings_of(changes)
            jobs[name] = resolve(settings, materials)
            typed = jobs[name].settings()
            self.variants.append(Variant(name, {key: typed[key] for key in changes}, origin))
        self.first = next(iter(jobs.values()))
        self.archs = list({job.model.arch for job in jobs.values()})
        # Seed by seed, so that a study stopped halfway has whole pairs.
        self.runs, self._settings = {}, {}
        for offset in range(config.seeds):
            for variant in self.variants:
                settings = trial_settings(jobs[variant.name]) | {"train.seed": (self.first.train.seed or 0) + offset}
                self._settings[key := run_key(settings)] = settings
                if (twin := self.runs.setdefault(key, variant)) is not variant:
                    raise UserError(f"ablation.plan: '{twin.name}' and '{variant.name}' have the same settings.")
        self.budget = len(self.runs)

    def _settings_of(self, changes: Settings) -> tuple[Settings, str]:
        request = self.request
        base = request.written | self.found | request.pinned
        settings = request.written | self.found | self.plan.common | request.pinned
        if arch_of(settings | changes) == arch_of(base):
            origin = "the job's settings"
            origin = f"the best settings of {request.job.ablation.start_from}" if self.found else origin
            return settings | changes, origin
        # What was chosen for one architecture would make a straw man of another.
        scratch = issubclass(options_class(arch_of(settings | changes)), ScratchOptions)
        own = {
            *RECIPE_KEYS,
            *(key for key in base if key.startswith("model.") and key[6:] not in ModelConfig.model_fields),
        }
        if scratch:
            own |= {"model.layers", "train.frozen_layers", "train.layer_decay"} | (
                {"train.epochs"} - set(request.pinned)
            )
        kept = {key: value for key, value in settings.items() if key not in own or key in self.plan.common}
        return kept | changes, "its own architecture's default recipe"

    def relevant(self, trials: list[Trial]) -> list[Trial]:
        return in_plan(trials, self.runs)

    def propose(self, record: Record) -> Trial | None:
        done = {trial.key for trial in record.trials}
        key, variant = next((key, variant) for key, variant in self.runs.items() if key not in done)
        number = record.ask().number
        return record.describe(number, params=variant.changes, settings=self._settings[key], variant=variant.name)

    def identity(self) -> dict[str, Any]:
        """The job's own settings: the plan may grow or change, as runs are matched to it by their settings."""
        return placeless(
            trial_settings(resolve(self.request.written | self.found | self.request.pinned, self.materials))
        )

    def outline(self) -> dict[str, Any]:
        variants = [vars(variant) for variant in self.variants]
        return {"variants": variants, "seeds": self.request.job.ablation.seeds}
