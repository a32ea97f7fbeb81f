"""The searched parameters as the trials show them: their values, their scales and how much each one matters.

Optuna's importance is not used: it ignores pruned trials, and its shares sum to 1 even when nothing matters.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from msdf.analysis.finding import value_of
from msdf.analysis.wording import setting
from msdf.search.view import Trial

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
    """The share of the variance in the trials' ranks that each parameter explains, largest first.

    Ranks keep one collapsed trial from deciding everything, and let pruned trials count, as joint last.
    The strongest parameter's effect is taken out before the next is measured: a sampler that closes in on
    good values makes parameters move together, and one would otherwise get credit for another.
    """
    merits = {
        trial.number: -np.inf if trial.state == "pruned" else trial.merit(metric)
        for parameter in parameters
        for trial in parameter.trials
    }
    if len(merits) < FEWEST_TRIALS or len(set(merits.values())) < 2:
        return {}
    unexplained = _ranks(np.array(list(merits.values())))
    total, position = unexplained.var() * len(merits), {number: index for index, number in enumerate(merits)}
    waiting = {p.key: ([position[trial.number] for trial in p.trials], _groups(p)) for p in parameters}
    shares = {}
    while waiting:
        effects = {key: _effect(unexplained[rows], groups) for key, (rows, groups) in waiting.items()}
        key = max(effects, key=lambda key: effects[key][0])
        (rows, _), (squares, shifts) = waiting.pop(key), effects[key]
        shares[key] = float(squares / total)
        unexplained[rows] -= shifts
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


def _effect(ranks: np.ndarray, groups: np.ndarray) -> tuple[float, np.ndarray]:
    """The sum of squares between groups, less what as many groups explain by chance, and each trial's part in it."""
    sizes = np.bincount(groups)
    shifts = (np.bincount(groups, ranks) / sizes)[groups] - ranks.mean()
    between, spare = np.square(shifts).sum(), len(ranks) - len(sizes)
    by_chance = (len(sizes) - 1) * (ranks.var() * len(ranks) - between) / spare if spare else between
    return (between - by_chance, shifts) if between > by_chance else (0.0, np.zeros_like(shifts))
