"""The searched parameters as the trials show them: their values, their scales and how much each one matters.

Optuna's importance is not used: it ignores pruned trials, and its shares sum to 1 even when nothing matters.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc

from msdf.analysis.finding import value_of
from msdf.analysis.wording import setting
from msdf.search.view import Trial
from msdf.tasks.metrics import rank_shares
from msdf.tasks.task import find_metric

FEWEST_TRIALS = 6  # under this, no importance is given at all
MOST_CHOICES = 6  # a number that takes no more values than this is read as a choice among them
MOST_DEGREE = 6
LEVEL = 0.02  # of the F tests together: a sampler's trials are not independent, so 5% would let 9% through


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

    Ranks keep one collapsed trial from deciding everything. Parameters enter a regression one at a time, the surest
    first, while an F test tells their effect from chance; the rest get 0. So one that only moves with another, as
    happens when a sampler closes in on good values, gets no credit.
    """
    merits = _final_merits({trial.number: trial for parameter in parameters for trial in parameter.trials}, metric)
    if len(merits) < FEWEST_TRIALS or len(set(merits.values())) < 2:
        return {}
    ranks = rank_shares(np.array(list(merits.values())))
    waiting = {parameter.key: _terms(parameter, list(merits)) for parameter in parameters}
    design, shares = np.ones((len(ranks), 1)), dict.fromkeys(waiting, 0.0)
    while waiting:
        before = _fit(design, ranks)
        fits = {key: _fit(np.hstack([design, terms]), ranks) for key, terms in waiting.items()}
        chances = {key: _chance(before, after) for key, after in fits.items()}
        if chances[key := min(chances, key=chances.__getitem__)] > LEVEL / len(parameters):
            break
        shares[key] = float((before.variance - fits[key].variance) / ranks.var(ddof=1))
        design = np.hstack([design, waiting.pop(key)])
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _final_merits(trials: dict[int, Trial], metric: str) -> dict[int, float]:
    """A pruned trial counts at its last score, plus what the complete ones gained from that point on."""
    merit = find_metric(metric).merit
    gains: dict[tuple[str, float], list[float]] = {}
    for trial in trials.values():
        if trial.state == "complete":
            for stage, score in _stages(trial, metric).items():
                gains.setdefault(stage, []).append(trial.merit(metric) - merit(score))
    typical = {stage: fmean(each) for stage, each in gains.items()}

    def projected(trial: Trial) -> float:
        stages = list(_stages(trial, metric).items())
        return merit(stages[-1][1]) + typical.get(stages[-1][0], 0) if stages else -np.inf

    return {number: t.merit(metric) if t.state == "complete" else projected(t) for number, t in trials.items()}


def _stages(trial: Trial, metric: str) -> dict[tuple[str, float], float]:
    """Its scores in order, by the pruning check or else the epoch at which each was taken."""
    stages = {}
    for point in trial.curve:
        if "percent" in point:
            stages["percent", point["percent"]] = point["probe"]
        elif "validation" in point:
            stages["epoch", point["epoch"]] = point["validation"][metric]
    return stages


def _terms(parameter: Parameter, numbers: list[int]) -> np.ndarray:
    """A row for each trial: which choice it has, or a polynomial of its place in a range, so that no scale matters.

    The columns are centred on the trials that have the key, as having it is the doing of another key.
    """
    on_range = np.array([parameter.continuous and is_number(value) for value in parameter.values])
    names = np.where(on_range, "", [setting(value) for value in parameter.values])
    columns = (names[:, None] == np.unique(names)).astype(float)
    if parameter.continuous:
        degree, places = int(np.clip(np.sqrt(on_range.sum()) / 2.5, 2, MOST_DEGREE)), np.zeros(len(names))
        places[on_range] = 2 * rank_shares(np.array(parameter.numbers)) - 1
        columns = np.hstack([columns, places[:, None] ** np.arange(1, degree + 1)])
    terms, row_of = np.zeros((len(numbers), columns.shape[1])), {number: row for row, number in enumerate(numbers)}
    terms[[row_of[trial.number] for trial in parameter.trials]] = columns - columns.mean(0)
    return terms


class _Fit(NamedTuple):
    squares: float  # of the residuals
    freedom: int

    @property
    def variance(self) -> float:
        return self.squares / self.freedom


def _fit(design: np.ndarray, ranks: np.ndarray) -> _Fit:
    weights, _, rank, _ = np.linalg.lstsq(design, ranks, rcond=1e-9)
    return _Fit(float(np.square(ranks - design @ weights).sum()) + 1e-12, len(ranks) - int(rank))


def _chance(before: _Fit, after: _Fit) -> float:
    """That terms with no effect would improve the fit as much."""
    if not (added := before.freedom - after.freedom) or not after.freedom:
        return 1.0
    return float(fdtrc(added, after.freedom, max(before.squares - after.squares, 0) / added / after.variance))
