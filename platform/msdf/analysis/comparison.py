"""One variant against the reference, allowing for both seed noise and the sampling of evaluation rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from msdf.analysis.influence import Measurement, row_variance
from msdf.metrics import merit

FALSE_CLAIM_RATE = 0.05  # for a whole study, shared among its comparisons
# One imagined row in favour of each side. Without them, models that differ on few rows or none would get
# an interval of next to no width.
IMAGINED_ROWS = 2
VERDICTS = {1: "better", 0: "unclear", -1: "worse"}


@dataclass(frozen=True)
class Comparison:
    paired: int  # seeds on which both sides have a result
    delta: float | None = None  # the variant's score less the reference's
    margin: float | None = None  # half the interval's width
    verdict: str = "unclear"


def compare(
    reference: Mapping[int, Measurement], variant: Mapping[int, Measurement], metric: str, comparisons: int
) -> Comparison:
    """Compare two sets of runs, each by seed, as one of a study's `comparisons`."""
    seeds = sorted(reference.keys() & variant.keys())
    if not seeds:
        return Comparison(paired=0)
    seed_deltas = np.array([variant[seed].value - reference[seed].value for seed in seeds])
    delta = float(seed_deltas.mean())
    if len(seeds) == 1:
        return Comparison(paired=1, delta=delta)
    row_deltas = np.mean([variant[seed].influence - reference[seed].influence for seed in seeds], axis=0)
    margin = float(margin_of_error(seed_deltas, np.square(row_deltas).sum(), len(row_deltas), comparisons))
    return Comparison(len(seeds), delta, margin, VERDICTS[int(direction(merit(metric, delta), margin))])


def margin_of_error(
    seed_deltas: np.ndarray, row_squares: float | np.ndarray, rows: int, comparisons: int
) -> np.ndarray:
    """sqrt((t * SE_seeds)^2 + (z * SE_rows)^2) at Bonferroni's level. Seeds lie along the last axis.

    Each source of noise keeps its own quantile: pooling the degrees of freedom trusts three seeds too much
    whenever they happen to agree.
    """
    seeds = seed_deltas.shape[-1]
    level = 1 - FALSE_CLAIM_RATE / (2 * comparisons)
    from_seeds = stdtrit(seeds - 1, level) ** 2 * seed_deltas.var(-1, ddof=1) / seeds
    from_rows = ndtri(level) ** 2 * row_variance(row_squares + IMAGINED_ROWS, rows)
    return np.sqrt(from_seeds + from_rows)


def direction(gain: float | np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """The sign of a gain whose interval excludes zero, else 0."""
    return np.sign(gain) * (np.abs(gain) > margin)
