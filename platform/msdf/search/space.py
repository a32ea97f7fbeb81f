"""A search space bound to a job: which keys are searched, how a trial's values are drawn, and what is tried first."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from optuna.distributions import BaseDistribution

from msdf.config.base import Settings
from msdf.config.request import Request
from msdf.config.validation import applicable, arch_of, keys_for, make_job, typed
from msdf.errors import UserError, within
from msdf.search.dimensions import STRUCTURAL, Dimension
from msdf.search.distributions import clamp, distribution_of, in_words, is_continuous, values_of
from msdf.search.fitting import fitted, scale_of
from msdf.search.materials import TokenizedData
from msdf.search.resolve import resolve


class Space:
    def __init__(self, written: dict[str, Dimension], request: Request, tokenized: TokenizedData) -> None:
        self.tokenized = tokenized
        self.pinned = {key: request.pinned[key] for key in written if key in request.pinned}
        self.dimensions = {key: dimension for key, dimension in written.items() if key not in self.pinned}
        self.fixed = {key: value for key, value in request.given.items() if key not in self.dimensions}
        self.start: Settings = {}  # the job file's values of searched keys
        if not self.dimensions.keys() & {"model.encoder", "model.revision"}:
            tokenized.of(request.job.model)  # or its faults would be told as the space's
        for key in list(self.dimensions):
            self._bind(key, request.written.get(key))
        if not self.dimensions:
            raise UserError(
                "Every key of the search space is pinned or does not apply. To run one configuration, use `msdf train`."
            )
        # The job file's values, completed by the recipe; then the recipe alone, where that differs.
        first = self._completed(self.start)
        recipe = self._completed({key: value for key, value in self.start.items() if key in STRUCTURAL})
        self.priors = [first] if first == recipe else [first, recipe]

    def draw(self, choose: Callable[[str, BaseDistribution], Any]) -> Settings:
        """One value for each key that applies, given those drawn before it."""
        params: Settings = {}
        for key in self.dimensions:
            if self._applies(key, self.fixed | params):
                params[key] = choose(key, self._distribution(key, self.fixed | params))
        return params

    def points(self, most: int) -> list[Settings]:
        """Every configuration, or `most` of them."""

        def extend(params: Settings, keys: list[str]) -> Iterator[Settings]:
            if not keys:
                yield params
            elif not self._applies(keys[0], self.fixed | params):
                yield from extend(params, keys[1:])
            else:
                for value in values_of(self._distribution(keys[0], self.fixed | params), most):
                    yield from extend(params | {keys[0]: value}, keys[1:])

        return list(itertools.islice(extend({}, list(self.dimensions)), most))

    @property
    def can_repeat(self) -> bool:
        """Whether two trials can draw the same values: not if every trial has a continuous one."""
        return not any(
            is_continuous(distribution_of(dimension))
            and not dimension.when
            and all(key in keys_for(arch_of(context)) for context in self.contexts())
            for key, dimension in self.dimensions.items()
        )

    def contexts(self) -> list[Settings]:
        """The fixed settings with each architecture and encoder of the search."""
        axes = {key: self.dimensions[key].choices or [] for key in STRUCTURAL if key in self.dimensions}
        return [self.fixed | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def describe(self) -> dict[str, str]:
        described = {}
        for key, dimension in self.dimensions.items():
            ranges = {in_words(self._distribution(key, context)) for context in self._contexts_of(key)}
            text = ranges.pop() if len(ranges) == 1 else f"{in_words(distribution_of(dimension))}, times the recipe's"
            conditions = [f"{name} is {' or '.join(map(str, values))}" for name, values in dimension.when.items()]
            described[key] = text + (f" (when {' and '.join(conditions)})" if conditions else "")
        return described

    def _distribution(self, key: str, settings: Settings) -> BaseDistribution:
        dimension = self.dimensions[key]
        return distribution_of(dimension, scale_of(key, dimension, settings, self.tokenized))

    def _applies(self, key: str, settings: Settings, undecided: frozenset[str] = frozenset()) -> bool:
        if key not in keys_for(arch_of(settings)):
            return False
        conditions = {name: wanted for name, wanted in self.dimensions[key].when.items() if name not in undecided}
        values = make_job(applicable(settings)).settings() if conditions else {}
        return all(name in values and values[name] in wanted for name, wanted in conditions.items())

    def _contexts_of(self, key: str) -> list[Settings]:
        undecided = frozenset(self.dimensions) - set(STRUCTURAL)
        return [context for context in self.contexts() if self._applies(key, context, undecided)]

    def _bind(self, key: str, given: Any) -> None:
        if not (contexts := self._contexts_of(key)):
            del self.dimensions[key]
            self.fixed |= {} if given is None else {key: given}
            return
        with within("search.space"):
            dimension = fitted(key, self.dimensions[key], contexts, self.tokenized)
        if given is not None:
            self.start[key] = typed(key, given, arch_of(contexts[0]))
        if dimension.choices:  # Optuna takes a first value from outside a range, but not from outside a list
            choices = dimension.choices + ([] if given is None else [self.start[key]])
            dimension = replace(dimension, choices=list(dict.fromkeys(choices)))
        self.dimensions[key] = dimension

    def _completed(self, start: Settings) -> Settings:
        """These values, and for every other key the one nearest to its default."""
        default = make_job(applicable(self.fixed | start)).settings()
        structure = {
            key: clamp(default[key], self._distribution(key, {})) for key in STRUCTURAL if key in self.dimensions
        }
        known = resolve(self.fixed | start | structure, self.tokenized).settings()
        return self.draw(lambda key, within: known[key] if key in start else clamp(known[key], within))
