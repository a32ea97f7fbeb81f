"""Each row's influence on the classification metrics, and their blind spots. intervals.py explains both."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msdf.tasks.intervals import BlindSpots, Measurement
from msdf.tasks.metrics import row_losses

CHANCE_AUC = 0.5
# For AUC, the share of its pairs that an imagined bad row loses. A row ranked at random would lose half.
MISRANKED_SHARE = 0.75
# A ratio of small counts is biased, and averaging over many classes shrinks the noise but not the bias. To first
# order, the true score lies between the scores with this many hits taken from, and added to, every class.
HITS_LESS_AND_MORE = {"recall": (0.0, 0.0), "precision": (1.0, 0.25), "f1": (0.0, 0.5)}
_CELLS_AT_ONCE = 1 << 20
_COLUMNS_AT_ONCE = 32


class Tally(NamedTuple):
    """Three counts for each class, which determine every macro and weighted score."""

    hits: np.ndarray
    misses: np.ndarray
    false_claims: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, predicted: np.ndarray, classes: int) -> "Tally":
        right = labels == predicted
        sides = labels[right], labels[~right], predicted[~right]
        return cls(*(np.bincount(rows, minlength=classes) for rows in sides))

    def plus(self, hits: float | np.ndarray = 0, misses: int = 0, false_claims: int = 0) -> "Tally":
        """The counts with the same change made to every class."""
        return Tally(self.hits + hits, self.misses + misses, self.false_claims + false_claims)

    def errors(self, metric: str) -> np.ndarray:
        """What each class's score sets against its hits."""
        if metric.endswith("f1"):
            return (self.misses + self.false_claims) / 2
        return self.misses if metric.endswith("recall") else self.false_claims

    def scores(self, metric: str, empty: float = 0.0) -> np.ndarray:
        """Each class's score, or `empty` where the ratio has nothing under it."""
        under = self.hits + self.errors(metric)
        return np.divide(self.hits, under, out=np.full(len(under), empty), where=under > 0)

    def terms(self, metric: str) -> np.ndarray:
        """What each class adds to the numerator and to the denominator of the mean over classes."""
        support = self.hits + self.misses
        weights = support if metric.startswith("weighted") else support + self.false_claims > 0
        return np.array([self.scores(metric) * weights, weights])


def measure(
    labels: np.ndarray, probabilities: np.ndarray, metric: str, predicted: np.ndarray | None = None
) -> Measurement:
    classes, predicted = probabilities.shape[1], probabilities.argmax(1) if predicted is None else predicted
    if metric == "auc":
        areas, sizes, rows = _auc_placements(labels, probabilities)
        value, blind = float(areas.mean()), _auc_blind_spots(areas, sizes, classes)
    elif metric == "loss":
        rows = row_losses(labels, probabilities)
        value, blind = float(rows.mean()), _loss_blind_spots(rows, probabilities)
    elif metric in ("accuracy", "weighted_recall"):  # two names for one score
        rows = predicted == labels
        value = float(rows.mean())
        blind = _accuracy_blind_spots(value, len(labels))
    else:
        tally = Tally.of(labels, predicted, classes)
        value, rows = _jackknife(labels, predicted, tally, metric)
        blind = class_mean_blind_spots(tally, metric)
    return Measurement(value, rows - rows.mean(), blind)


def _jackknife(labels: np.ndarray, predicted: np.ndarray, tally: Tally, metric: str) -> tuple[float, np.ndarray]:
    """A macro or weighted score, and the scaled effect of leaving out each row. One row touches two classes at most."""
    terms = tally.terms(metric)
    without_hit = tally.plus(hits=-1).terms(metric) - terms
    without_miss = tally.plus(misses=-1).terms(metric) - terms
    without_claim = tally.plus(false_claims=-1).terms(metric) - terms

    total = terms.sum(1, keepdims=True)
    without_mistake = without_miss.take(labels, 1) + without_claim.take(predicted, 1)
    weighted_sum, weight = total + np.where(labels == predicted, without_hit.take(labels, 1), without_mistake)
    return float(total[0, 0] / total[1, 0]), -(len(labels) - 1) * weighted_sum / np.maximum(weight, 1)


def _auc_placements(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The area and the size of each class that is present, and the rows' influence on the mean area.

    A row's placement, as DeLong calls it, is the share of the other side that it is ranked rightly against.
    """
    rows, influence = len(labels), np.zeros(len(labels))
    present, sizes = np.unique(labels, return_counts=True)
    if len(present) < 2:
        return np.array([CHANCE_AUC]), sizes, influence
    members = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
    areas = np.zeros(len(present))
    for index, (inside, scores) in enumerate(zip(members, _columns(probabilities, present), strict=True)):
        size, others = len(inside), rows - len(inside)
        inside = inside[scores[inside].argsort()]
        ranked = scores[inside]
        # Only rows that reach the class's lowest score can outrank one of its rows. A good model has few.
        reaching = scores >= ranked[0]
        reaching[inside] = False
        rivals = np.flatnonzero(reaching)
        rivals = rivals[scores[rivals].argsort()]
        against = scores[rivals]
        below, up_to = against.searchsorted(ranked, "left"), against.searchsorted(ranked, "right")
        placements = 1 - (len(rivals) - (below + up_to) / 2) / others
        outranked = np.bincount(np.concatenate([below, up_to]), minlength=len(rivals) + 1).cumsum()[:-1] / (2 * size)
        areas[index] = area = placements.mean()
        # A row outside the class has influence 1 - area - outranked. The constant 1 - area is taken from the class's
        # own rows instead, which is the same once the influence is centred.
        influence[rivals] -= outranked / max(others - 1, 1)
        influence[inside] += (placements - area) / max(size - 1, 1) - (1 - area) / max(others - 1, 1)
    # Leaving out a class's only row takes the class out of the mean.
    for index in np.flatnonzero(sizes == 1).tolist():
        influence[members[index]] += areas[index] - areas.mean()
    return areas, sizes, influence * (rows - 1) / len(present)


def _columns(matrix: np.ndarray, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Contiguous columns. Read one at a time, a wide matrix would cost a cache miss for every cell."""
    for start in range(0, len(wanted), _COLUMNS_AT_ONCE):
        yield from np.ascontiguousarray(matrix.take(wanted[start : start + _COLUMNS_AT_ONCE], 1).T)


def _accuracy_blind_spots(value: float, rows: int) -> BlindSpots:
    return BlindSpots(value, value, value / (rows + 1), (1 - value) / (rows + 1))


def _loss_blind_spots(losses: np.ndarray, probabilities: np.ndarray) -> BlindSpots:
    """A loss has no ceiling, so the imagined bad row costs the larger of the worst loss seen and a wrong label's."""
    rows, classes = probabilities.shape
    blocks = np.array_split(probabilities, 1 + probabilities.size // _CELLS_AT_ONCE)
    all_labels = -sum(np.log(np.maximum(block, np.finfo(np.float32).tiny)).sum(dtype=float) for block in blocks)
    mislabelled = (all_labels - losses.sum()) / (rows * max(classes - 1, 1))
    value, worst = float(losses.mean()), float(max(mislabelled, losses.max()))
    return BlindSpots(value, value, value / (rows + 1), max(worst - value, 0) / (rows + 1))


def _auc_blind_spots(areas: np.ndarray, sizes: np.ndarray, classes: int) -> BlindSpots:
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


def class_mean_blind_spots(tally: Tally, metric: str) -> BlindSpots:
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
