"""How much each evaluation row moves a score.

To first order every metric is a mean of one value per row. The spread of those values tells how far the score
would move on another sample of rows, as a bootstrap does, but in one pass.
"""

from dataclasses import dataclass

import numpy as np

from msdf.metrics import auc, class_scores, row_losses


@dataclass(frozen=True)
class Measurement:
    value: float
    influence: np.ndarray  # one value per row, with mean 0


def measure(labels: np.ndarray, probabilities: np.ndarray, metric: str) -> Measurement:
    if metric == "auc":
        value, rows = auc(labels, probabilities), _auc_placements(labels, probabilities)
    elif metric in ("accuracy", "loss"):
        rows = row_losses(labels, probabilities) if metric == "loss" else probabilities.argmax(1) == labels
        value = float(rows.mean())
    else:
        value, rows = _jackknife(labels, probabilities.argmax(1), probabilities.shape[1], metric)
    return Measurement(value, rows - rows.mean())


def row_variance(squares: float | np.ndarray, rows: int) -> float | np.ndarray:
    """A score's variance over samples of rows, from the sum of its squared influence values."""
    return squares / (rows * max(rows - 1, 1))


def _jackknife(labels: np.ndarray, predicted: np.ndarray, classes: int, metric: str) -> tuple[float, np.ndarray]:
    """A macro or weighted score, and the scaled effect of leaving out each row. One row touches two classes at most."""
    right = labels == predicted
    hits, misses, false_claims = (
        np.bincount(rows, minlength=classes) for rows in (labels[right], labels[~right], predicted[~right])
    )
    terms = _terms(hits, misses, false_claims, metric)
    without_hit = _terms(hits - 1, misses, false_claims, metric) - terms
    without_miss = _terms(hits, misses - 1, false_claims, metric) - terms
    without_claim = _terms(hits, misses, false_claims - 1, metric) - terms

    total = terms.sum(1, keepdims=True)
    without_mistake = without_miss.take(labels, 1) + without_claim.take(predicted, 1)
    weighted_sum, weight = total + np.where(right, without_hit.take(labels, 1), without_mistake)
    return float(total[0, 0] / total[1, 0]), -(len(labels) - 1) * weighted_sum / np.maximum(weight, 1)


def _terms(hits: np.ndarray, misses: np.ndarray, false_claims: np.ndarray, metric: str) -> np.ndarray:
    """What each class adds to the numerator and to the denominator of the mean over classes."""
    average, kind = metric.split("_")
    # A spare last class takes the other side of every mistake, so that each class's counts can change alone.
    confusion = np.diag(np.append(hits, 0))
    confusion[:-1, -1], confusion[-1, :-1] = misses, false_claims
    weights = hits + misses if average == "weighted" else hits + misses + false_claims > 0
    return np.stack([class_scores(confusion)[kind][:-1] * weights, weights])


def _auc_placements(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """DeLong's values: the share of the other side that each row is ranked rightly against, averaged over classes."""
    influence = np.zeros(len(labels))
    present = np.unique(labels)
    if len(present) < 2:
        return influence
    for label in present:
        inside, scores = labels == label, probabilities[:, label].astype(np.float64)
        for side, signed in ((inside, scores), (~inside, -scores)):
            own, others = signed[side], np.sort(signed[~side])
            beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
            influence[side] += (beaten - beaten.mean()) * len(labels) / len(own)
    return influence / len(present)
