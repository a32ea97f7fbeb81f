"""How far one model's score could move on another sample of rows."""

import math
from statistics import NormalDist

import numpy as np

from msdf.analysis.influence import measure, row_variance

Z_95 = NormalDist().inv_cdf(0.975)


def score_interval(labels: np.ndarray, probabilities: np.ndarray, metric: str) -> tuple[float, float]:
    """The 95% interval of the score. It covers the sampling of rows, not the luck of the seed."""
    measured = measure(labels, probabilities, metric)
    value, rows = measured.value, len(labels)
    variance = float(row_variance(np.square(measured.influence).sum(), rows))
    if metric == "loss":
        # Losses are positive with a long tail, so the interval is symmetric in their logarithm.
        stretch = math.exp(Z_95 * math.sqrt(variance) / value) if value > 0 else 1.0
        return value / stretch, value * stretch
    # The score is treated as a share of as many rows as would give its variance. A perfect score has none.
    varies = variance > 1e-20 and 0 < value < 1
    return _wilson(value, value * (1 - value) / variance if varies else rows)


def _wilson(share: float, rows: float) -> tuple[float, float]:
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))
