"""An ablation plan as it is written: named variants, or a sweep."""

import itertools
from dataclasses import dataclass
from typing import Any

from msdf.config.base import Settings
from msdf.config.documents import PLANS, mapping_of
from msdf.config.request import Request
from msdf.config.schema import flatten
from msdf.config.validation import arch_of, check_keys
from msdf.errors import UserError
from msdf.study.dimensions import check_varies


@dataclass(frozen=True)
class AblationPlan:
    common: Settings  # what every variant changes
    variants: dict[str, Settings]  # the first is the reference
    swept: list[str]


def _settings(written: Any, name: str) -> Settings:
    if not isinstance(written, dict | None):
        raise UserError(f"ablation.plan: '{name}' must hold settings, such as {{model.afm: none}}, not {written!r}.")
    return flatten(written or {})


def _crossed(sweep: Settings) -> dict[str, Settings]:
    if not 1 <= len(sweep) <= 2 or not all(isinstance(values, list) and values for values in sweep.values()):
        raise UserError("ablation.plan: a sweep gives one or two keys a list of values each.")
    points = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    return {", ".join(f"{key.partition('.')[2]}={value}" for key, value in point.items()): point for point in points}


def read_plan(request: Request) -> AblationPlan:
    """The job's plan with its keys checked. Needs neither the data nor the encoder."""
    document = dict(mapping_of(request.job.ablation.plan, PLANS, "ablation plan"))
    common = _settings(document.pop("common", None), "common")
    sweep, variants = _settings(document.get("sweep"), "sweep"), {}
    for name, changes in document.items():
        variants |= _crossed(sweep) if name == "sweep" else {str(name): _settings(changes, name)}
    if len(variants) < 2:
        raise UserError("ablation.plan needs a reference and at least one variant to compare with it.")
    for changes in variants.values():
        for key in common | changes:
            check_varies(key, "ablation.plan")
        check_keys(common | changes, [arch_of(request.written | common | request.pinned | changes)])
    return AblationPlan(common, variants, list(sweep))
