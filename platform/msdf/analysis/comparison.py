"""One variant against the reference, allowing for both seed noise and the sampling of evaluation rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot
from statistics import fmean

import numpy as np
from scipy.special import ndtri, stdtrit

from msdf.analysis.influence import Measurement, row_variance
from msdf.tasks.task import find_metric

FALSE_CLAIM_RATE = 0.05  # for a whole study, shared among its comparisons
# Imagined rows, half in favour of each side and as telling as a row can be. Without them, models that differ on few
# rows of a class, or on none, would get an interval of next to no width. With four, verdicts on a few rows are close
# to the exact sign test's.
IMAGINED_ROWS = 4
# Where rows are graded, not right or wrong, the most telling row is worth several ordinary mistakes.
GRADED_METRICS, IMAGINED_GRADED_ROWS = ("auc", "loss"), 2
# How far the two sides may differ on classes that have no score in the sample, as standard deviations: on any one
# of them by its whole range, and on all of them together by about 0.3.
UNSCORED_EACH, UNSCORED_TOGETHER = 0.5, 0.15
VERDICTS = {1: "better", 0: "unclear", -1: "worse"}

Pairs = list[tuple[Measurement, Measurement]]  # the reference's run and the variant's, on each seed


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
    pairs = [(reference[seed], variant[seed]) for seed in seeds]
    margin = float(margin_of_error(seed_deltas, _variance_over_rows(pairs, metric), comparisons)) + _bias(pairs, delta)
    return Comparison(len(seeds), delta, margin, VERDICTS[int(direction(find_metric(metric).merit(delta), margin))])


def _variance_over_rows(pairs: Pairs, metric: str) -> float:
    """SE_rows squared: what the rows show, and what they could hide."""
    row_deltas = np.mean([second.influence - first.influence for first, second in pairs], axis=0)
    blind = [run.blind for pair in pairs for run in pair]
    step = fmean(spots.fall + spots.rise for spots in blind)
    imagined = (IMAGINED_GRADED_ROWS if metric in GRADED_METRICS else IMAGINED_ROWS) * step**2
    unscored = fmean(
        (UNSCORED_EACH * hypot(*spots.unscored)) ** 2 + (UNSCORED_TOGETHER * sum(spots.unscored)) ** 2
        for spots in blind
    )
    return float(row_variance(np.square(row_deltas).sum(), len(row_deltas))) + imagined + float(unscored)


def _bias(pairs: Pairs, delta: float) -> float:
    """How far the difference moves when both sides are read at their lowest, or both at their highest."""
    lows = fmean(second.blind.low - first.blind.low for first, second in pairs)
    highs = fmean(second.blind.high - first.blind.high for first, second in pairs)
    return max(abs(lows - delta), abs(highs - delta))


def margin_of_error(seed_deltas: np.ndarray, variance_over_rows: float | np.ndarray, comparisons: int) -> np.ndarray:
    """sqrt((t * SE_seeds)^2 + (z * SE_rows)^2) at Bonferroni's level. Seeds lie along the last axis.

    Each source of noise keeps its own quantile: pooling the degrees of freedom trusts three seeds too much
    whenever they happen to agree.
    """
    seeds = seed_deltas.shape[-1]
    level = 1 - FALSE_CLAIM_RATE / (2 * comparisons)
    from_seeds = stdtrit(seeds - 1, level) ** 2 * seed_deltas.var(-1, ddof=1) / seeds
    from_rows = ndtri(level) ** 2 * variance_over_rows
    return np.sqrt(from_seeds + from_rows)


def direction(gain: float | np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """The sign of a gain whose interval excludes zero, else 0."""
    return np.sign(gain) * (np.abs(gain) > margin)
