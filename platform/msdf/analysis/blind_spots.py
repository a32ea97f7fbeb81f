"""What a sample of rows cannot show about a score.

The spread of the rows at hand says nothing of a mistake that happened not to occur, or of a class that happened
not to appear. A class of six rows that are all right has no spread at all.
"""

from dataclasses import dataclass

import numpy as np

from msdf.analysis.tallies import Tally

CHANCE_AUC = 0.5
# The share of its pairs that a bad row loses. One that is taken for another class ranks at random, and loses half.
MISRANKED_SHARE = 0.75
# A ratio of small counts is biased, and a mean over many classes keeps the bias while its noise shrinks. To first
# order, the bias lies between the effects of these changes to every class's hits, whether or not the split fixed the
# classes' sizes.
HITS_LESS_AND_MORE = {"recall": (0.0, 0.0), "precision": (1.0, 0.25), "f1": (0.0, 0.5)}
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class BlindSpots:
    low: float  # the score with unscored classes and small-sample bias taken at their lowest
    high: float  # and at their highest
    fall: float  # the most that one more row could lower the score
    rise: float  # and raise it
    unscored: tuple[float, ...] = ()  # how far each class that has no score of its own could move the mean


def of_accuracy(value: float, rows: int) -> BlindSpots:
    return BlindSpots(value, value, value / (rows + 1), (1 - value) / (rows + 1))


def of_loss(losses: np.ndarray, probabilities: np.ndarray) -> BlindSpots:
    """A loss has no ceiling. The worst row is the worst one seen or, if that costs more, one with a wrong label."""
    rows, classes = probabilities.shape
    blocks = np.array_split(probabilities, 1 + probabilities.size // _CELLS_AT_ONCE)
    all_labels = -sum(np.log(np.maximum(block, np.finfo(np.float32).tiny)).sum(dtype=float) for block in blocks)
    mislabelled = (all_labels - losses.sum()) / (rows * max(classes - 1, 1))
    value, worst = float(losses.mean()), float(max(mislabelled, losses.max()))
    return BlindSpots(value, value, value / (rows + 1), max(worst - value, 0) / (rows + 1))


def of_auc(areas: np.ndarray, sizes: np.ndarray, classes: int) -> BlindSpots:
    """From the areas and sizes of the classes that are present. An absent class lies between chance and perfect."""
    if len(areas) < 2:
        return BlindSpots(0.0, 1.0, 0.0, 0.0, (1.0,))
    absent, inside, outside = classes - len(areas), sizes + 1, sizes.sum() - sizes + 1
    value, total = float(areas.mean()), float(areas.sum())
    return BlindSpots(
        low=min(value, (total + absent * CHANCE_AUC) / classes),
        high=(total + absent) / classes,
        fall=MISRANKED_SHARE * _largest_pair(areas / inside, areas / outside) / classes,
        rise=_largest_pair((1 - areas) / inside, (1 - areas) / outside) / classes,
        unscored=((1 - CHANCE_AUC) / classes,) * absent,
    )


def of_class_mean(tally: Tally, metric: str) -> BlindSpots:
    """For precision, recall and F1. A class whose ratio has nothing under it lies anywhere between 0 and 1."""
    average, kind = metric.split("_")
    by_rows = average == "weighted"
    weights = tally.hits + tally.misses if by_rows else np.ones(len(tally.hits))
    total, scores = weights.sum(), tally.scores(metric)
    # False claims alone give a class an F1 of 0, but say nothing of how its own rows would fare.
    scored = tally.hits + (tally.false_claims if kind == "precision" else tally.misses) > 0

    def effect(changed: Tally, empty: float, joins: bool) -> np.ndarray:
        """How one more row moves the mean through each class. If it `joins` the class, it adds to its weight."""
        after = changed.scores(metric, empty)
        moved = weights * (after - tally.scores(metric, empty))
        return (moved + by_rows * joins * (after - weights @ scores / total)) / (total + by_rows)

    less, more = HITS_LESS_AND_MORE[kind]
    spotless = tally.errors(metric) == 0
    lowest = tally.plus(hits=-np.where(spotless, 0, np.minimum(less, tally.hits))).scores(metric, empty=0.0)
    by_miss, by_claim = effect(tally.plus(misses=1), 0.0, True), effect(tally.plus(false_claims=1), 0.0, False)
    return BlindSpots(
        low=float(weights @ lowest / total),
        high=float(weights @ tally.plus(hits=more).scores(metric, empty=1.0) / total),
        fall=_largest_pair(-by_miss, -by_claim),
        rise=max(0.0, float(effect(tally.plus(hits=1), 1.0, True).max())),
        unscored=tuple(weights[~scored] / total),
    )


def _largest_pair(as_label: np.ndarray, as_answer: np.ndarray) -> float:
    """The largest effect of a row that has one class for its label and another for its answer."""
    labels, answers = (np.argsort(effects)[-2:] for effects in (as_label, as_answer))
    pairs = [as_label[label] + as_answer[answer] for label in labels for answer in answers if label != answer]
    return float(max([0.0, *pairs]))
