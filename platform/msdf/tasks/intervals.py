"""How far a score could move on another sample of rows, for any task.

To first order every metric is a mean of one value per row, called the row's influence. The spread of those values
gives what a bootstrap would, in one pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

TAIL = 0.025
RESAMPLES = 400


@dataclass(frozen=True)
class BlindSpots:
    """What the rows at hand cannot show: a mistake that happened not to occur, or a class that did not appear.

    Without this, six rows that are all right would give an interval of no width.
    """

    low: float  # the score with unscored classes and small-sample bias taken at their lowest
    high: float  # and at their highest
    fall: float  # the most that one more row could lower the score
    rise: float  # and raise it
    unscored: tuple[float, ...] = ()  # how far each class that has no score of its own could move the mean


@dataclass(frozen=True)
class Measurement:
    value: float
    influence: np.ndarray  # one value per row, with mean 0
    blind: BlindSpots

    def interval(self, bounds: tuple[float, float]) -> tuple[float, float]:
        """The 95% interval of a score that lies within `bounds`. It covers the sampling of rows, not the seed.

        Each end imagines one more row, the one that would pull the score furthest its way. For a plain share of rows
        that is Clopper and Pearson's construction, and for a weighted count it is Fay and Feuer's.
        """
        blind = self.blind
        variance = float(row_variance(np.square(self.influence).sum(), len(self.influence)))
        low = _quantile(blind.low - blind.fall, variance + blind.fall**2, TAIL, bounds)
        high = _quantile(blind.high + blind.rise, variance + blind.rise**2, 1 - TAIL, bounds)
        return min(low, self.value), max(high, self.value)


def bootstrap(
    score: Callable[[np.ndarray, np.ndarray], float],
    targets: np.ndarray,
    predictions: np.ndarray,
    fall: float,
    rise: float,
) -> Measurement:
    """Where influence has no formula: resampled scores stand in for the rows' values, with the same variance.

    Every model gets the same resamples, so two such measurements are paired as rows are. One scored NaN is left out.
    """
    random, value = np.random.default_rng(0), float(score(targets, predictions))
    samples = (random.integers(len(targets), size=len(targets)) for _ in range(RESAMPLES))
    scores = np.array([score(targets[rows], predictions[rows]) for rows in samples])
    if (scored := int(np.isfinite(scores).sum())) < RESAMPLES / 20:  # too few to show a spread, so assume the most
        return Measurement(
            value, np.zeros(RESAMPLES), BlindSpots(value, value, len(targets) * fall, len(targets) * rise)
        )
    influence = np.nan_to_num(scores - np.nanmean(scores)) * RESAMPLES / math.sqrt(scored)
    return Measurement(value, influence, BlindSpots(value, value, fall, rise))


def row_variance(squares: float | np.ndarray, rows: int) -> float | np.ndarray:
    """A score's variance over samples of rows, from the sum of its squared influence values."""
    return squares / (rows * max(rows - 1, 1))


def _quantile(mean: float, variance: float, level: float, bounds: tuple[float, float]) -> float:
    """Of the beta distribution with this mean and variance, of the gamma with one bound, or of the normal with none."""
    from scipy.special import betaincinv, gammaincinv, ndtri

    lowest, highest = bounds
    if variance <= 0 or not lowest < mean < highest:
        return min(max(mean, lowest), highest)
    if math.isinf(lowest):
        return mean + float(ndtri(level)) * math.sqrt(variance)
    above, width = mean - lowest, highest - lowest
    if math.isinf(highest):
        return lowest + float(gammaincinv(above**2 / variance, level) * variance / above)
    share = above / width
    rows = share * (1 - share) / (variance / width**2)  # as many as would give a plain share this variance
    return lowest + width * float(betaincinv(share * rows, (1 - share) * rows, level))
