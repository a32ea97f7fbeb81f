"""Scores of class probabilities against true labels, with scikit-learn's conventions.

The tests compare them with sklearn.metrics. Workers do not call it, because it is slow to import and tens of times
slower at each pruning check.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from msdf.tasks.task import Scores


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts with true classes down and predicted classes across."""
    cells = labels.astype(np.int64) * classes + predicted
    return np.bincount(cells, minlength=classes * classes).reshape(classes, classes)


def class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    return count_scores(np.diag(confusion), confusion.sum(1), confusion.sum(0))


def count_scores(hits: np.ndarray, support: np.ndarray, claimed: np.ndarray) -> dict[str, np.ndarray]:
    """Precision, recall and F1 of each class. A ratio with nothing under it is 0."""
    return {
        "precision": hits / np.maximum(claimed, 1),
        "recall": hits / np.maximum(support, 1),
        "f1": 2 * hits / np.maximum(support + claimed, 1),
    }


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Area under the ROC curve: the mean over classes of each against the rest. Ties count half."""
    areas = []
    for label in np.unique(labels):
        inside = probabilities[labels == label, label]
        outside = np.sort(probabilities[labels != label, label])
        if len(outside):
            beaten = np.searchsorted(outside, inside, "left") + np.searchsorted(outside, inside, "right")
            areas.append(beaten.mean() / (2 * len(outside)))
    return float(np.mean(areas)) if areas else 0.5


def score(labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray | None = None) -> Scores:
    """Every overall score. Macro means cover the classes that are present or predicted."""
    predicted = probabilities.argmax(1) if predicted is None else predicted
    confusion = confusion_matrix(labels, predicted, probabilities.shape[1])
    support = confusion.sum(1)
    seen = (support + confusion.sum(0)) > 0
    scores = {"accuracy": float(np.trace(confusion) / len(labels))}
    for name, values in class_scores(confusion).items():
        scores[f"macro_{name}"] = float(values[seen].mean())
        scores[f"weighted_{name}"] = float(values @ support / len(labels))
    scores["auc"] = auc(labels, probabilities)
    scores["loss"] = float(row_losses(labels, probabilities).mean())
    return scores


def row_losses(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each row's cross-entropy, capped where float32 probabilities run out."""
    right = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return -np.log(np.maximum(right, np.finfo(np.float32).tiny))


def rank_shares(values: np.ndarray) -> np.ndarray:
    """From 0 to 1, with ties sharing their mean rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(values))


def share_bounds(hits: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's bounds on a share, at one standard error."""
    centre, half = (hits + 0.5) / (rows + 1), np.sqrt(hits * np.maximum(rows - hits, 0) / rows + 0.25) / (rows + 1)
    return centre - half, centre + half


def fit_temperature(loss: Callable[[float], float]) -> float:
    """`loss` is the rows' total when their logits are multiplied by its argument."""
    from scipy.optimize import minimize_scalar

    def cost(log_temperature: float) -> float:
        # The last term is a prior, or a few rows that are all right would send every confidence to 1.
        return loss(math.exp(-log_temperature)) + 2 * log_temperature**2

    return math.exp(minimize_scalar(cost, bounds=(-3, 3), options={"xatol": 1e-3}).x)


def per_class(hits: np.ndarray, support: np.ndarray, claimed: np.ndarray, names: Sequence[str]) -> dict[str, Scores]:
    table = count_scores(hits, support, claimed)
    return {
        name: {**{key: float(values[index]) for key, values in table.items()}, "support": int(support[index])}
        for index, name in enumerate(names)
    }
