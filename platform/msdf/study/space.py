"""A search space fitted to the job, its encoder and its data."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from msdf.config.architectures import options_class
from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import SECTIONS
from msdf.config.validation import applicable, arch_of, keys_for, make_job
from msdf.errors import UserError
from msdf.study.dimensions import Dimension
from msdf.study.distributions import LARGEST_GRID, clamp, nearest_value, values_of
from msdf.study.materials import Materials
from msdf.study.resolve import RECIPE_KEYS, resolve

# Drawn before the rest, whose ranges and existence depend on them.
_STRUCTURAL = ("model.arch", "model.encoder")

Chooser = Callable[[str, BaseDistribution], Any]


class Space:
    def __init__(self, written: dict[str, Dimension], request: Request, materials: Materials) -> None:
        self.materials = materials
        self.pinned = [key for key in written if key in request.pinned]
        keys = sorted((key for key in written if key not in self.pinned), key=lambda key: key not in _STRUCTURAL)
        if not keys:
            raise UserError("Every key of the search space is pinned. To run one configuration, use `msdf train`.")
        self.dimensions = {key: written[key] for key in keys}
        self.fixed = {key: value for key, value in request.given.items() if key not in keys}
        self.choices: dict[str, list[Any]] = {}
        given = {key: value for key, value in request.written.items() if key in keys and value is not None}
        for key in keys:
            self._fit(key, given.get(key))
        self.priors = self._priors(given)

    def draw(self, choose: Chooser) -> Settings:
        """One value for each key that exists, and whose conditions hold, given those drawn before it."""
        params: Settings = {}
        for key, dimension in self.dimensions.items():
            so_far = self.fixed | params
            if key in keys_for(arch_of(so_far)) and self._holds(dimension, so_far):
                params[key] = choose(key, self.distribution(key, so_far))
        return params

    def distribution(self, key: str, settings: Settings) -> BaseDistribution:
        if key in self.choices:
            return CategoricalDistribution(self.choices[key])
        dimension = self.dimensions[key]
        scale = self._recipe(settings)[key] if dimension.relative else 1
        low, high = (float(f"{bound * scale:.12g}") for bound in (dimension.low or 0, dimension.high or 0))
        if _is_whole(key, arch_of(settings)):
            return IntDistribution(math.ceil(low), math.floor(high), dimension.log, int(dimension.step or 1))
        return FloatDistribution(low, high, dimension.log, dimension.step)

    def grid(self) -> list[Settings] | None:
        """Every configuration, if the space is finite and small."""
        axes = [values_of(self.distribution(key, self._contexts(key)[0])) for key in self.dimensions]
        if not all(axes) or math.prod(map(len, axes)) > LARGEST_GRID:
            return None
        points = (dict(zip(self.dimensions, values, strict=True)) for values in itertools.product(*axes))
        drawn = (self.draw(lambda key, _, point=point: point[key]) for point in points)  # type: ignore[misc]
        return list({repr(params): params for params in drawn}.values())

    def describe(self) -> dict[str, str]:
        described = {}
        for key, dimension in self.dimensions.items():
            match self.distribution(key, self._contexts(key)[0]):
                case CategoricalDistribution(choices=choices):
                    text = ", ".join(map(str, choices))
                case FloatDistribution(low=low, high=high) | IntDistribution(low=low, high=high):
                    text = f"{low:g} to {high:g}" + (", log scale" if dimension.log else "")
            conditions = [f"{name} is {' or '.join(map(str, values))}" for name, values in dimension.when.items()]
            described[key] = text + (f" (when {' and '.join(conditions)})" if conditions else "")
        return described

    def _recipe(self, settings: Settings) -> Settings:
        """The default settings for this architecture and encoder."""
        keys = (*_STRUCTURAL, "model.revision", "model.trust_remote_code")
        return resolve({key: settings[key] for key in keys if key in settings}, self.materials).settings()

    def _holds(self, dimension: Dimension, settings: Settings) -> bool:
        if not dimension.when:
            return True
        values = make_job(applicable(settings)).settings()
        return all(
            key in values and values[key] in [_typed(key, value, settings) for value in wanted]
            for key, wanted in dimension.when.items()
        )

    def _contexts(self, key: str) -> list[Settings]:
        """The fixed settings with each architecture and encoder that this key can meet."""
        axes = {name: self.choices[name] for name in _STRUCTURAL if name in self.choices and name != key}
        every = [self.fixed | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        return [context for context in every if key in keys_for(arch_of(context))]

    def _fit(self, key: str, given: Any) -> None:
        dimension, contexts = self.dimensions[key], self._contexts(key)
        order = list(self.dimensions)
        if later := [name for name in dimension.when if name in order and order.index(name) >= order.index(key)]:
            raise UserError(f"search.space: {key} depends on {later[0]}, which must come before it.")
        if not contexts:
            del self.dimensions[key]
        elif dimension.low is None:
            self.choices[key] = self._fit_choices(key, contexts, given)
        elif dimension.relative and key not in RECIPE_KEYS:
            raise UserError(f"search.space: only {', '.join(RECIPE_KEYS)} can be relative to the recipe, not {key}.")
        else:
            for context in contexts:
                bounds: Any = self.distribution(key, context)
                for bound in (bounds.low, bounds.high):
                    resolve(context | {key: bound}, self.materials)

    def _fit_choices(self, key: str, contexts: list[Settings], given: Any) -> list[Any]:
        dimension = self.dimensions[key]
        if dimension.coverage and key != "train.max_length":
            raise UserError(f"search.space: coverage chooses train.max_length, not {key}.")
        values = [_typed(key, value, contexts[0]) for value in dimension.choices or []]
        if key == "train.max_length":
            values = self._lengths(dimension, values, contexts)
        if key == "model.num_heads":
            fitting = [heads for heads in values if all(self._builds(context | {key: heads}) for context in contexts)]
            if not fitting:
                raise UserError(f"search.space: none of model.num_heads {values} divides the encoder's width.")
            values = fitting
        if given is not None:
            values.append(_typed(key, given, contexts[0]))
        for context, value in itertools.product(contexts, values):
            resolve(context | {key: value}, self.materials)
        return list(dict.fromkeys(values))

    def _lengths(self, dimension: Dimension, lengths: list[int], contexts: list[Settings]) -> list[int]:
        """Lengths that the encoders take and that differ in what they cut."""
        jobs = [resolve(context, self.materials) for context in contexts]
        views = [self.materials.of(job.model) for job in jobs]
        ceiling = min(view.encoder.max_length for view in views)
        if dimension.coverage:
            ceiling = min(ceiling, max(job.train.max_length or 0 for job in jobs))
            lengths = [views[0].length_covering(share) for share in dimension.coverage]
        by_cut: dict[int, int] = {}
        for length in sorted(min(length or ceiling, ceiling) for length in lengths):
            by_cut.setdefault(min(length, max(view.length_covering(1) for view in views)), length)
        return list(by_cut.values())

    def _builds(self, settings: Settings) -> bool:
        try:
            resolve(settings, self.materials)
        except UserError:
            return False
        return True

    def _priors(self, given: Settings) -> list[Settings]:
        """The job file's values, completed by the recipe; then the recipe alone, where that differs."""
        first, second = (
            self._completed(given),
            self._completed({key: given[key] for key in _STRUCTURAL if key in given}),
        )
        return [first] if first == second else [first, second]

    def _completed(self, start: Settings) -> Settings:
        default = make_job(applicable(self.fixed | start)).settings()
        structure = {key: nearest_value(default[key], self.choices[key]) for key in _STRUCTURAL if key in self.choices}
        known = resolve(self.fixed | start | structure, self.materials).settings()
        return self.draw(lambda key, within: known[key] if key in start else clamp(known[key], within))


def _typed(key: str, value: Any, settings: Settings) -> Any:
    return make_job({"model.arch": arch_of(settings), key: value}).settings()[key]


@cache
def _is_whole(key: str, arch: str) -> bool:
    section, _, name = key.partition(".")
    fields = options_class(arch) if name not in SECTIONS[section].model_fields else SECTIONS[section]
    schema = fields.model_json_schema()["properties"][name]
    return any(form.get("type") == "integer" for form in schema.get("anyOf", [schema]))
