"""A search space fitted to the job, the data and the encoders: what is searched, drawn and tried first."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.schema import Job, arch_of, keys_for, typed_value
from msdf.errors import UserError, within
from msdf.models.heads.options import options_class
from msdf.search.dimensions import STRUCTURAL, Dimension
from msdf.search.tokenized import TokenizedData
from msdf.search.trial_job import LONGEST_BY_DEFAULT, head_width, trial_job


class Space:
    """`params` are a trial's values of the searched keys. A `structure` is only its architecture and encoder."""

    def __init__(
        self, written: dict[str, Dimension], request: Request, tokenized: TokenizedData, is_variant: bool = False
    ) -> None:
        self.tokenized, self.is_variant = tokenized, is_variant
        self.pinned = {key: request.pinned[key] for key in written if key in request.pinned}
        self.dimensions = {key: dimension for key, dimension in written.items() if key not in self.pinned}
        self.start: Settings = {}  # the job file's values of searched keys
        self._fixed = (request.on_equal_terms() if "model.arch" in self.dimensions else request).without(
            self.dimensions
        )
        if not self.dimensions.keys() & {"model.encoder", "model.revision"}:
            tokenized.of(request.job.model)  # opened now, so that its errors are not blamed on search.space
        for key in list(self.dimensions):
            self._bind(key, request.written.get(key))
        if not self.dimensions:
            raise UserError(
                "Every key of the search space is pinned or does not apply. To run one configuration, use `msdf train`."
            )
        # The first trials: the job file's values, completed by the recipe; then the recipe alone, if that differs.
        first = self._completed(self.start)
        recipe = self._completed({key: value for key, value in self.start.items() if key in STRUCTURAL})
        self.priors = [first] if first == recipe else [first, recipe]

    def job(self, params: Settings) -> Job:
        """The complete job of the trial with these values."""
        return trial_job(self._fixed.job_with(params), self.tokenized, self.is_variant)

    def draw(self, choose: Callable[[str, BaseDistribution], Any]) -> Settings:
        """One value for each key that applies, given those drawn before it."""
        params: Settings = {}
        for key in self.dimensions:
            if self._applies(key, params):
                params[key] = choose(key, self._distribution(key, params))
        return params

    def nearest(self, values: Settings) -> tuple[Settings, dict[str, BaseDistribution]]:
        """The point nearest to these values, or else to the recipe's, and its keys' distributions."""
        known, found = self.priors[-1] | values, dict[str, BaseDistribution]()
        return self.draw(lambda key, within: clamp(known.get(key), found.setdefault(key, within))), found

    def most_trials(self, wanted: int) -> int:
        """Fewer than wanted, if there are not as many configurations."""
        if not self.can_repeat:
            return wanted
        points = self.points(wanted)
        return min(wanted, len(points) + sum(prior not in points for prior in self.priors))

    def near_recipe(self, moves: Iterable[tuple[str, float]], held: Iterable[str]) -> list[Settings]:
        """For each move that the space allows, the `held` keys' values: the recipe's, with one times a factor."""
        if self.can_repeat or self.dimensions.keys() & set(STRUCTURAL):
            return []
        recipe = {key: self.priors[-1][key] for key in held if key in self.priors[-1]}
        moved = (
            recipe | {key: clamp(recipe[key] * factor, self._distribution(key, {}))}
            for key, factor in moves
            if key in recipe
        )
        return [params for params in moved if not any(params.items() <= prior.items() for prior in self.priors)]

    def points(self, most: int) -> list[Settings]:
        """Every configuration, or `most` of them."""

        def extend(params: Settings, keys: list[str]) -> Iterator[Settings]:
            if not keys:
                yield params
            elif not self._applies(keys[0], params):
                yield from extend(params, keys[1:])
            else:
                for value in _values_of(self._distribution(keys[0], params), most):
                    yield from extend(params | {keys[0]: value}, keys[1:])

        return list(itertools.islice(extend({}, list(self.dimensions)), most))

    def structures(self) -> list[Settings]:
        """Every searched combination of architecture and encoder; `[{}]` if neither is searched."""
        axes = {key: self.dimensions[key].choices or [] for key in STRUCTURAL if key in self.dimensions}
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    @property
    def archs(self) -> list[str]:
        return list(dict.fromkeys(map(self._arch, self.structures())))

    @property
    def can_repeat(self) -> bool:
        """Whether two trials can draw the same values. They cannot if every trial has a continuous key."""
        return not any(
            _is_continuous(_distribution_of(dimension))
            and not dimension.when
            and all(key in keys_for(arch) for arch in self.archs)
            for key, dimension in self.dimensions.items()
        )

    def describe(self) -> dict[str, str]:
        """Each key's range in words. This is part of a study's identity, so the wording must not change."""
        described = {}
        for key, dimension in self.dimensions.items():
            ranges = {_in_words(self._distribution(key, structure)) for structure in self._structures_with(key)}
            text = ranges.pop() if len(ranges) == 1 else f"{_in_words(_distribution_of(dimension))}, times the recipe's"
            conditions = [f"{name} is {' or '.join(map(str, values))}" for name, values in dimension.when.items()]
            described[key] = text + (f" (when {' and '.join(conditions)})" if conditions else "")
        return described

    def _arch(self, params: Settings) -> str:
        return arch_of(self._fixed.given | params)

    def _distribution(self, key: str, params: Settings) -> BaseDistribution:
        if not (dimension := self.dimensions[key]).relative:
            return _distribution_of(dimension)
        # A relative range multiplies the key's default for this architecture and encoder, whatever else is set.
        bare = self._fixed.without(
            self._fixed.given.keys() - {*STRUCTURAL, "model.trust_remote_code", "train.lora_rank"}
        )
        job = bare.job_with({name: params[name] for name in STRUCTURAL if name in params})
        return _distribution_of(dimension, scale=trial_job(job, self.tokenized).settings()[key])

    def _applies(self, key: str, params: Settings, undecided: frozenset[str] = frozenset()) -> bool:
        """Whether the architecture has the key and its `when` holds. Conditions on `undecided` keys count as met."""
        if key not in keys_for(self._arch(params)):
            return False
        conditions = {name: wanted for name, wanted in self.dimensions[key].when.items() if name not in undecided}
        values = self._fixed.job_with(params).settings() if conditions else {}
        return all(name in values and values[name] in wanted for name, wanted in conditions.items())

    def _structures_with(self, key: str) -> list[Settings]:
        undecided = frozenset(self.dimensions) - set(STRUCTURAL)
        return [structure for structure in self.structures() if self._applies(key, structure, undecided)]

    def _bind(self, key: str, in_job_file: Any) -> None:
        """Fits one dimension and notes its first value. A key that no trial can have is fixed instead."""
        if not (structures := self._structures_with(key)):
            del self.dimensions[key]
            if in_job_file is not None:
                self._fixed = replace(self._fixed, written=self._fixed.written | {key: in_job_file})
            return
        with within("search.space"):
            self._fit(key, structures)
        if in_job_file is not None:
            self.start[key] = typed_value(key, in_job_file, self._arch(structures[0]))
        if choices := self.dimensions[key].choices:
            # Optuna accepts a first value outside a range, but not outside a list of choices.
            choices = choices + ([self.start[key]] if key in self.start else [])
            self.dimensions[key] = replace(self.dimensions[key], choices=list(dict.fromkeys(choices)))

    def _fit(self, key: str, structures: list[Settings]) -> None:
        """Narrows the choices to those that suit every structure, and refuses a value that no trial could use."""
        dimension = self.dimensions[key]
        if any(key in options_class(self._arch(structure)).width_divisors for structure in structures):
            dimension = replace(dimension, choices=self._divisors(key, dimension, structures))
        elif key == "train.max_length" and dimension.low is None:
            dimension = replace(dimension, choices=self._lengths(dimension, structures))
        self.dimensions[key] = dimension
        for structure in structures:
            bounds: Any = self._distribution(key, structure)
            for value in dimension.choices or (bounds.low, bounds.high):
                self.job(structure | {key: value})

    def _divisors(self, key: str, dimension: Dimension, structures: list[Settings]) -> list[int | None]:
        models = [self._fixed.job_with(structure).model for structure in structures]
        widths = sorted({head_width(model, self.tokenized.of(model)) for model in models})
        offered = dimension.choices or list(range(dimension.low, dimension.high + 1, int(dimension.step or 1)))
        if not (fitting := [value for value in offered if not any(width % (value or 1) for width in widths)]):
            raise UserError(f"none of {key} {offered} divides the width {' and '.join(map(str, widths))}.")
        return fitting

    def _lengths(self, dimension: Dimension, structures: list[Settings]) -> list[int]:
        """Lengths that every encoder takes. Of those that cut no text, only the shortest is kept."""
        views = [self.tokenized.of(self._fixed.job_with(structure).model) for structure in structures]
        lengths, ceiling = dimension.choices or [], min(view.encoder.max_length for view in views)
        if dimension.coverage:
            lengths = [min(views[0].length_covering(share), LONGEST_BY_DEFAULT) for share in dimension.coverage]
        longest = max(view.length_covering(1) for view in views)
        by_cut: dict[int, int] = {}
        for length in sorted(min(length or ceiling, ceiling) for length in lengths):
            by_cut.setdefault(min(length, longest), length)
        return list(by_cut.values())

    def _completed(self, start: Settings) -> Settings:
        """These values, and for every other key the one nearest to its default."""
        default = self._fixed.job_with(start).settings()
        structure = {
            key: clamp(default[key], self._distribution(key, {})) for key in STRUCTURAL if key in self.dimensions
        }
        known = self.job(start | structure).settings()
        return self.draw(lambda key, distribution: known[key] if key in start else clamp(known[key], distribution))


def _rounded(value: Any) -> Any:
    """So that 0.1 + 2 * 0.1 is 0.3."""
    return float(f"{value:.12g}") if isinstance(value, float) else value


def _last_step(low: float, high: float, step: float) -> int:
    return math.floor((high - low) / step + 1e-9)


def _distribution_of(dimension: Dimension, scale: float = 1) -> BaseDistribution:
    if dimension.choices:
        return CategoricalDistribution(dimension.choices)
    low, high, step = _rounded(dimension.low * scale), _rounded(dimension.high * scale), dimension.step
    if step:
        high = _rounded(low + step * _last_step(low, high, step))
    if dimension.whole:
        return IntDistribution(low, int(high), dimension.log, int(step or 1))
    return FloatDistribution(low, high, dimension.log, step)


def suggest(trial: optuna.Trial, key: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    method: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return method(key, distribution.low, distribution.high, step=distribution.step, log=distribution.log)


def _is_continuous(distribution: BaseDistribution) -> bool:
    return isinstance(distribution, FloatDistribution) and not distribution.step


def _values_of(distribution: Any, most: int) -> list[Any]:
    """A distribution's values, or `most` of them."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    low, high, step = distribution.low, distribution.high, distribution.step
    if not step:
        return np.linspace(low, high, most).tolist()
    return [_rounded(low + index * step) for index in range(min(_last_step(low, high, step) + 1, most))]


def clamp(value: Any, distribution: Any) -> Any:
    """The distribution's value that is nearest to this one."""
    if isinstance(distribution, CategoricalDistribution):
        if value in distribution.choices:
            return value
        numbers: list[Any] = [choice for choice in distribution.choices if isinstance(choice, int | float)]
        if numbers and isinstance(value, int | float):
            return min(numbers, key=lambda choice: abs(choice - value))
        return distribution.choices[0]
    low, high, step = distribution.low, distribution.high, distribution.step
    value = high if value is None else min(max(value, low), high)
    return _rounded(low + step * round((value - low) / step)) if step else value


def _in_words(distribution: Any) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return ", ".join("null" if choice is None else str(choice) for choice in distribution.choices)
    steps = f", in steps of {distribution.step:g}" if distribution.step not in (None, 1) else ""
    return f"{distribution.low:g} to {distribution.high:g}{steps}" + (", log scale" if distribution.log else "")
