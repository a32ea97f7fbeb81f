"""Questions about Optuna's distributions that it does not answer itself."""

from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution

LARGEST_GRID = 2000


def suggest(trial: optuna.Trial, key: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    method = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return method(key, distribution.low, distribution.high, step=distribution.step, log=distribution.log)


def values_of(distribution: Any) -> list[Any]:
    """A distribution's values; none if it is continuous."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    count = round((distribution.high - distribution.low) / distribution.step) + 1 if distribution.step else 0
    return [distribution.low + index * distribution.step for index in range(count if count <= LARGEST_GRID else 0)]


def nearest_value(value: Any, choices: list[Any]) -> Any:
    numbers = [choice for choice in choices if isinstance(choice, int | float)]
    if value in choices:
        return value
    return (
        min(numbers, key=lambda choice: abs(choice - value))
        if numbers and isinstance(value, int | float)
        else choices[0]
    )


def clamp(value: Any, distribution: Any) -> Any:
    if values := values_of(distribution):
        return nearest_value(value, values)
    return distribution.high if value is None else min(max(value, distribution.low), distribution.high)
