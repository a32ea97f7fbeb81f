"""How much each evaluation row moves a score.

To first order every metric is a mean of one value per row. The spread of those values tells how far the score
would move on another sample of rows, as a bootstrap does, but in one pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msdf.analysis import blind_spots
from msdf.analysis.blind_spots import CHANCE_AUC, BlindSpots
from msdf.analysis.tallies import Tally
from msdf.tasks.metrics import row_losses

_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Measurement:
    value: float
    influence: np.ndarray  # one value per row, with mean 0
    blind: BlindSpots


def measure(labels: np.ndarray, probabilities: np.ndarray, metric: str) -> Measurement:
    classes = probabilities.shape[1]
    if metric == "auc":
        areas, sizes, rows = _auc_placements(labels, probabilities)
        value, blind = float(areas.mean()), blind_spots.of_auc(areas, sizes, classes)
    elif metric == "loss":
        rows = row_losses(labels, probabilities)
        value, blind = float(rows.mean()), blind_spots.of_loss(rows, probabilities)
    elif metric in ("accuracy", "weighted_recall"):  # two names for one score
        rows = probabilities.argmax(1) == labels
        value = float(rows.mean())
        blind = blind_spots.of_accuracy(value, len(labels))
    else:
        predicted = probabilities.argmax(1)
        tally = Tally.of(labels, predicted, classes)
        value, rows = _jackknife(labels, predicted, tally, metric)
        blind = blind_spots.of_class_mean(tally, metric)
    return Measurement(value, rows - rows.mean(), blind)


def row_variance(squares: float | np.ndarray, rows: int) -> float | np.ndarray:
    """A score's variance over samples of rows, from the sum of its squared influence values."""
    return squares / (rows * max(rows - 1, 1))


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
        # Only the rows that reach the class's lowest score outrank any of it, and under a good model they are few.
        reaching = scores >= ranked[0]
        reaching[inside] = False
        rivals = np.flatnonzero(reaching)
        rivals = rivals[scores[rivals].argsort()]
        against = scores[rivals]
        below, up_to = against.searchsorted(ranked, "left"), against.searchsorted(ranked, "right")
        placements = 1 - (len(rivals) - (below + up_to) / 2) / others
        outranked = np.bincount(np.concatenate([below, up_to]), minlength=len(rivals) + 1).cumsum()[:-1] / (2 * size)
        areas[index] = area = placements.mean()
        # Every other row is 1 - area above the mean placement, less what it outranks. A shift of all rows is free.
        influence[rivals] -= outranked / max(others - 1, 1)
        influence[inside] += (placements - area) / max(size - 1, 1) - (1 - area) / max(others - 1, 1)
    # Without its only row a class leaves the mean, as in the jackknife.
    for index in np.flatnonzero(sizes == 1):
        influence[members[index]] += areas[index] - areas.mean()
    return areas, sizes, influence * (rows - 1) / len(present)


def _columns(matrix: np.ndarray, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Contiguous columns. Read one at a time, a wide matrix would cost a cache miss for every cell."""
    for start in range(0, len(wanted), _COLUMNS_AT_ONCE):
        yield from np.ascontiguousarray(matrix.take(wanted[start : start + _COLUMNS_AT_ONCE], 1).T)
