"""The searched parameters as the trials show them: their values, their scales and how much each one matters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from msdf.analysis.outcome import value_of
from msdf.analysis.wording import setting
from msdf.study.view import Trial

FEWEST_TRIALS = 6  # under this, no importance is given at all
MOST_CHOICES = 6  # a number that takes no more values than this is read as a choice among them
MOST_BINS = 8


@dataclass(frozen=True)
class Parameter:
    key: str
    trials: list[Trial]  # those that have it: a conditional key is missing from the others
    values: list[Any]

    @property
    def numbers(self) -> list[float]:
        return [value for value in self.values if is_number(value)]

    @property
    def continuous(self) -> bool:
        return len(set(self.numbers)) > MOST_CHOICES or len({n for n in self.numbers if n != round(n, 4)}) > 1

    @property
    def logarithmic(self) -> bool:
        low, high = min(self.numbers), max(self.numbers)
        return low > 0 and high / low >= (3 if self.key.endswith("lr") else 30)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def choices(values: list[Any]) -> list[str]:
    """The distinct values as written: numbers first and in order, then the rest as they come."""
    ordered = sorted(values, key=lambda value: (0, value) if is_number(value) else (1, 0))
    return list(dict.fromkeys(map(setting, ordered)))


def varied_parameters(trials: list[Trial], metric: str) -> list[Parameter]:
    """Each key that took more than one value among the trials that were scored or pruned."""
    judged = [trial for trial in trials if trial.state == "pruned" or value_of(trial, metric) is not None]
    parameters = []
    for key in dict.fromkeys(key for trial in judged for key in trial.params):
        having = [trial for trial in judged if key in trial.params]
        parameters.append(Parameter(key, having, [trial.params[key] for trial in having]))
    return [parameter for parameter in parameters if len(choices(parameter.values)) > 1]


def importance(parameters: list[Parameter], metric: str) -> dict[str, float]:
    """The share of the variance in the trials' ranks that each parameter explains alone, largest first.

    Ranks keep one collapsed trial from deciding everything, and let pruned trials count, as joint last.
    """
    merits = {
        trial.number: -np.inf if trial.state == "pruned" else trial.merit(metric)
        for parameter in parameters
        for trial in parameter.trials
    }
    if len(merits) < FEWEST_TRIALS or len(set(merits.values())) < 2:
        return {}
    ranks = _ranks(np.array(list(merits.values())))
    rank_of, total = dict(zip(merits, ranks, strict=True)), ranks.var() * len(ranks)
    shares = {
        parameter.key: _explained(np.array([rank_of[t.number] for t in parameter.trials]), _groups(parameter)) / total
        for parameter in parameters
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1, with ties sharing their mean rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(values))


def _groups(parameter: Parameter) -> np.ndarray:
    """A group for each trial: its choice, or its quantile of a range, which makes the scale irrelevant."""
    names = [setting(value) for value in parameter.values]
    if parameter.continuous:
        bins = int(np.clip(np.sqrt(len(parameter.numbers)) // 1.4, 2, MOST_BINS))
        quantiles = iter(_ranks(np.array(parameter.numbers)) * bins)
        names = [f"bin {int(next(quantiles))}" if is_number(value) else setting(value) for value in parameter.values]
    return np.unique(names, return_inverse=True)[1]


def _explained(ranks: np.ndarray, groups: np.ndarray) -> float:
    """The sum of squares between groups, less what as many groups would explain by chance."""
    sizes = np.bincount(groups)
    if len(sizes) == len(ranks):
        return 0.0
    within = np.square(ranks - (np.bincount(groups, ranks) / sizes)[groups]).sum()
    between = ranks.var() * len(ranks) - within
    return max(0.0, float(between - (len(sizes) - 1) * within / (len(ranks) - len(sizes))))
