"""An ablation plan with each variant's settings. It needs neither the data nor the encoder."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.config.documents import PLANS, mapping_of
from msdf.config.request import UNMARKED, Request, anchored
from msdf.config.schema import Job, arch_of, check_keys, flatten, keys_for
from msdf.environment import lasting_directory
from msdf.errors import UserError, within
from msdf.files import read_json
from msdf.models.heads.options import PRETRAINED_ONLY, RECIPE_KEYS, ScratchOptions, options_class
from msdf.search.dimensions import check_varies

_FINE_TUNING_KEYS = (
    "model.layers",
    "train.frozen_layers",
    "train.layer_decay",
    "train.epochs",
    "train.restarts",
    "train.lora_rank",
)
_SIZED_KEYS = ("model.layers", "train.frozen_layers", "train.layer_decay", "train.max_length")


@dataclass(frozen=True)
class PlannedVariant:
    changed: list[str]  # the keys that the variant itself sets
    request: Request  # with the keys pinned that its own search must leave alone
    origin: str  # a phrase on how its other settings were chosen

    @property
    def job(self) -> Job:
        return self.request.job


@dataclass(frozen=True)
class AblationPlan:
    base: Settings  # changes to the request that hold whatever the plan: those from ablation.start_from
    variants: dict[str, PlannedVariant]  # the first is the reference
    swept: list[str]
    spent_seeds: list[int] | None  # see Origin


def read_plan(request: Request) -> AblationPlan:
    document, home = mapping_of(request.job.ablation.plan, request.home, PLANS, "ablation plan")
    found, spent_seeds = _starting_point(request.job.ablation.start_from)
    if request.origin.spent_seeds is not None:
        spent_seeds = request.origin.spent_seeds
    with within("ablation.plan"):
        common = anchored(_settings(document.pop("common", None), "common"), home)
        sweep = _settings(document.get("sweep"), "sweep")
        changes: dict[str, Settings] = {}
        for name, written in document.items():
            named = _crossed(sweep) if name == "sweep" else {str(name): _settings(written, name)}
            if twice := named.keys() & changes.keys():
                raise UserError(f"two variants are named '{twice.pop()}'.")
            changes |= {name: anchored(each, home) for name, each in named.items()}
        if len(changes) < 2:
            raise UserError("it needs a reference and at least one variant to compare with it.")
    base = request.written | found | common | request.pinned
    if found.get("model.linear_probe") and common.get("model.linear_probe") is False:
        del found["train.epochs"]  # too few for a head without its warm start
    if len({(arch_of(base | each), (base | each).get("model.encoder")) for each in changes.values()}) > 1:
        request = request.on_equal_terms()
    sources, variants = _Sources(request, found, common, next(iter(changes.values()))), {}
    for name, changed in changes.items():
        with within(f"ablation.plan, variant '{name}'"):
            variants[name] = sources.variant(changed)
    request.check_options(variant.job.model.arch for variant in variants.values())
    base = sources.found_for(request.pinned) | request.pinned
    base = _suiting(arch_of(request.written | base), base)
    return AblationPlan(base, variants, list(sweep), spent_seeds)


def _suiting(arch: str, settings: Settings) -> Settings:
    from_scratch = issubclass(options_class(arch), ScratchOptions)
    return {key: value for key, value in settings.items() if not (from_scratch and key in PRETRAINED_ONLY)}


def _settings(written: Any, name: str) -> Settings:
    if not isinstance(written, dict | None):
        raise UserError(f"'{name}' must hold settings, such as {{model.afm: none}}, not {written!r}.")
    return flatten(written or {})


def _crossed(sweep: Settings) -> dict[str, Settings]:
    if not 1 <= len(sweep) <= 2 or not all(isinstance(values, list) and values for values in sweep.values()):
        raise UserError("a sweep gives one or two keys a list of values each.")
    points = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    return {", ".join(f"{key.partition('.')[2]}={value}" for key, value in point.items()): point for point in points}


def _starting_point(out: str | None) -> tuple[Settings, list[int] | None]:
    """A finished study's best settings, and the seeds that had a part in choosing them."""
    if out is None:
        return {}, None
    from msdf.search.folder import StudyFolder  # imported late, as it loads NumPy

    folder = StudyFolder(lasting_directory() / out)
    with within("ablation.start_from"):
        origin = folder.origin()
        summary = read_json(folder.summary) if origin and folder.summary.is_file() else {}
        if not origin or summary.get("status") != "finished":
            raise UserError(f"'{out}' is not the folder of a finished study.")
    seeds = {line["seed"] for line in summary["history"]} | set(origin.spent_seeds or ())
    best = UNMARKED | summary["best"]["settings"]  # as it ran, if it began before there were marks
    return {key: value for key, value in best.items() if key != "train.seed"}, sorted(seeds)


class _Sources:
    """Builds each variant's job. Later sources win: the job file, a search's best, `common`, the command line.

    Rates and options that were chosen for one architecture or encoder are not passed on to another, because they
    would handicap it in the comparison.
    """

    def __init__(self, request: Request, found: Settings, common: Settings, reference: Settings) -> None:
        self.request, self.found, self.common = request, found, common
        self.base = request.written | found | common | request.pinned
        self.reference_arch = arch_of(self.base | reference)
        self.job_arch = str((found | request.given).get("model.arch", self.reference_arch))

    def variant(self, changes: Settings) -> PlannedVariant:
        request, arch = self.request, arch_of(self.base | changes)
        check_keys(self.common | changes, [arch])
        for key in self.common | changes:
            check_varies(key)
        found = dict(self.found_for(self.base | changes))
        if "train.epochs" in self.common | request.pinned | changes:
            found.pop("train.restarts", None)  # or the variant would train for longer than it says
        settings = (
            self._passed_on(request.written, [self.job_arch], arch)
            | self._passed_on(found, [arch_of(self.found)], arch)
            | self.common
            | self._passed_on(request.pinned, [self.job_arch, self.reference_arch], arch)
            | {key: value for key, value in request.pinned.items() if key in (*self.common, "train.epochs")}
        )
        settings = _suiting(arch, settings)
        if changes.get("model.encoder", encoder := settings.get("model.encoder")) != encoder:
            settings.pop("model.revision", None)
        known, fixed = keys_for(arch), self.common | request.pinned | changes
        settings = {key: value for key, value in (settings | changes).items() if key in known}
        pinned = {key: value for key, value in settings.items() if key in fixed}
        own = replace(request, written=settings, pinned=pinned)
        own.job  # noqa: B018 - its mistakes are told under the variant's name
        return PlannedVariant(list(changes), own, self._origin(arch, self.base | changes))

    def found_for(self, settings: Settings) -> Settings:
        """The search's best settings, less those that do not suit the encoder named in `settings`."""
        if self._has_searched_encoder(settings):
            return self.found
        sized = {*_SIZED_KEYS, *options_class(arch_of(self.found)).width_divisors}
        behind = {*sized, "model.revision", *(() if self.request.job.ablation.same_recipe else RECIPE_KEYS)}
        return {key: value for key, value in self.found.items() if key not in behind}

    def _has_searched_encoder(self, settings: Settings) -> bool:
        if not self.found or self.request.origin.spent_seeds == []:
            return True
        searched, named = (Path(each["model.encoder"]) for each in (self.found, self.found | settings))
        # Compare by name if a folder is missing, as it may have moved.
        return searched.samefile(named) if searched.is_dir() and named.is_dir() else searched.name == named.name

    def _shares_recipe(self, arch: str) -> bool:
        return self.request.job.ablation.same_recipe and not issubclass(options_class(arch), ScratchOptions)

    def _passed_on(self, settings: Settings, chosen_for: Collection[str], arch: str) -> Settings:
        """Of settings that were chosen for other architectures, those that `arch` takes over."""
        if arch in chosen_for:
            return settings
        options = {f"model.{name}" for name in options_class(arch).model_fields}
        behind = {key for key in options if any(key in keys_for(other) for other in chosen_for)} | set(RECIPE_KEYS)
        if self._shares_recipe(arch):
            behind -= set(RECIPE_KEYS)
        if issubclass(options_class(arch), ScratchOptions):
            behind |= set(_FINE_TUNING_KEYS)
        return {key: value for key, value in settings.items() if key not in behind}

    def _origin(self, arch: str, settings: Settings) -> str:
        if self.found and (arch == arch_of(self.found) or self._shares_recipe(arch)):
            best = f"the best settings of {self.request.job.ablation.start_from}"
            if self._has_searched_encoder(settings) or self._shares_recipe(arch):
                return best
            return f"{best}, with the job's or its own encoder's rates and sizes"
        pinned = arch == self.reference_arch and any(key in self.request.pinned for key in RECIPE_KEYS)
        if arch == self.job_arch or pinned or self._shares_recipe(arch):
            return "the job's settings"
        return "its own architecture's default recipe"
