"""How far other seeds could move a difference, with the estimate shared among a study's variants.

docs/statistics.md gives the method. Its constants were set by benchmarks/verdicts.py.
"""

import math
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import fdtri, gammaincinv, ndtr

FALSE_CLAIM_RATE = 0.05  # for a whole study
# A shared estimate is held to a lower rate, which leaves room for a variant that is noisier than it looks.
_SHARED_RATE, _RATE_BESIDE_UNSTABLE = 0.04, 0.012
_UNSTABLE = 0.1  # the level of the F test that leaves the noisiest variant out
_MOST_SHARED = 4  # variants' worth of degrees of freedom
# By side: above what multiple of the shared variance its own counts, and how steeply.
_REFERENCE_EXCESS, _VARIANT_EXCESS = (1.0, 1.0), (1.5, 4.0)


@cache
def dunnett(comparisons: int, freedom: float = math.inf, rate: float = FALSE_CLAIM_RATE) -> float:
    """The two-sided critical value for comparisons that share one reference. For one, it is Student's."""
    shared, weights = np.polynomial.hermite_e.hermegauss(32)
    roots, widths = np.polynomial.legendre.leggauss(200)
    shares = ((roots + 1) / 2) ** 2  # finer near 0, where a small estimate lets a difference through
    spreads = np.ones(200) if math.isinf(freedom) else np.sqrt(2 * gammaincinv(freedom / 2, shares) / freedom)

    def excess(value: float) -> float:
        reach = math.sqrt(2) * value * spreads[:, None]
        inside = (ndtr(reach - shared) - ndtr(-reach - shared)) ** comparisons @ weights / weights.sum()
        return 1 - inside @ (widths * (roots + 1) / 2) - rate

    return brentq(excess, 1, 1e4)


def seed_margins(scores: np.ndarray, comparisons: int) -> np.ndarray:
    """The seeds' part of each variant's margin. `scores` is [..., variants, seeds], with the reference first."""
    variants, seeds = scores.shape[-2:]
    pairs = (scores[..., :, None, :] - scores[..., None, :, :]).var(-1, ddof=1) / seeds
    strict = dunnett(comparisons, seeds - 1) ** 2
    alone = strict * pairs[..., 0, 1:]
    if variants < 3:
        return np.sqrt(alone)

    totals = pairs.sum(-1)
    worst = totals.max(-1, keepdims=True)
    rest = (totals.sum(-1, keepdims=True) - 2 * worst) / ((variants - 1) * (variants - 2))
    has_unstable = worst / (variants - 1) > rest * fdtri(seeds - 1, (variants - 2) * (seeds - 1), 1 - _UNSTABLE)
    stable = ~(has_unstable & (np.arange(variants) == totals.argmax(-1, keepdims=True)))
    # Each variant's mean variance against the stable others, and the mean of that among the stable.
    own = (pairs * stable[..., None, :]).sum(-1) / (stable.sum(-1, keepdims=True) - stable)
    shared = (own * stable).sum(-1, keepdims=True) / stable.sum(-1, keepdims=True)
    usual = dunnett(comparisons, min(variants - 1, _MOST_SHARED) * (seeds - 1), _SHARED_RATE)
    wary = dunnett(comparisons, min(variants - 2, 2) * (seeds - 1), _RATE_BESIDE_UNSTABLE)
    together = np.where(has_unstable, wary, usual) ** 2 * shared
    sides = (own[..., :1], *_REFERENCE_EXCESS), (own[..., 1:], *_VARIANT_EXCESS)
    excess = sum(slope * np.maximum(side - multiple * shared, 0) for side, multiple, slope in sides)
    return np.sqrt(together + np.clip(alone - together, 0, strict * excess))
