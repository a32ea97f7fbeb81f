"""How far one model's score could move on another sample of rows."""

import numpy as np
from scipy.special import betaincinv, gammaincinv

from msdf.analysis.influence import measure, row_variance

TAIL = 0.025


def score_interval(labels: np.ndarray, probabilities: np.ndarray, metric: str) -> tuple[float, float]:
    """The 95% interval of the score. It covers the sampling of rows, not the luck of the seed.

    Each end imagines one more row, the one that would pull the score furthest its way. For a plain share of rows
    that is Clopper and Pearson's construction, and for a weighted count it is Fay and Feuer's.
    """
    measured = measure(labels, probabilities, metric)
    blind = measured.blind
    variance = float(row_variance(np.square(measured.influence).sum(), len(labels)))
    quantile = _gamma_quantile if metric == "loss" else _beta_quantile
    low = quantile(blind.low - blind.fall, variance + blind.fall**2, TAIL)
    high = quantile(blind.high + blind.rise, variance + blind.rise**2, 1 - TAIL)
    return min(low, measured.value), max(high, measured.value)


def _beta_quantile(mean: float, variance: float, level: float) -> float:
    """For a score between 0 and 1, taken as a share of as many rows as would give its variance."""
    if variance <= 0 or not 0 < mean < 1:
        return min(max(mean, 0.0), 1.0)
    rows = mean * (1 - mean) / variance
    return float(betaincinv(mean * rows, (1 - mean) * rows, level))


def _gamma_quantile(mean: float, variance: float, level: float) -> float:
    """For a score that is positive with a long tail."""
    if variance <= 0 or mean <= 0:
        return max(mean, 0.0)
    return float(gammaincinv(mean**2 / variance, level) * variance / mean)
