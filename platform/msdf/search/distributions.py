"""Optuna's distributions: making one from a dimension, and questions that it does not answer itself."""

import math
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from msdf.search.dimensions import Dimension


def _rounded(value: Any) -> Any:
    """So that 0.1 + 2 * 0.1 is 0.3."""
    return float(f"{value:.12g}") if isinstance(value, float) else value


def _last_step(low: float, high: float, step: float) -> int:
    return math.floor((high - low) / step + 1e-9)


def distribution_of(dimension: Dimension, scale: float = 1) -> BaseDistribution:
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


def is_continuous(distribution: BaseDistribution) -> bool:
    return isinstance(distribution, FloatDistribution) and not distribution.step


def values_of(distribution: Any, most: int) -> list[Any]:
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


def in_words(distribution: Any) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return ", ".join("null" if choice is None else str(choice) for choice in distribution.choices)
    steps = f", in steps of {distribution.step:g}" if distribution.step not in (None, 1) else ""
    return f"{distribution.low:g} to {distribution.high:g}{steps}" + (", log scale" if distribution.log else "")
