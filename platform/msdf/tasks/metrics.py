"""Scores of class probabilities against true labels, with scikit-learn's conventions.

The tests compare them with sklearn.metrics. Workers do not call it, because it is slow to import and tens of times
slower at each pruning check.
"""

from collections.abc import Sequence

import numpy as np

from msdf.tasks.task import Scores


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts with true classes down and predicted classes across."""
    cells = labels.astype(np.int64) * classes + predicted
    return np.bincount(cells, minlength=classes * classes).reshape(classes, classes)


def class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Precision, recall and F1 of each class. A ratio with nothing under it is 0."""
    hits, support, claimed = np.diag(confusion), confusion.sum(1), confusion.sum(0)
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


def score(labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    """Every overall score. Macro means cover the classes that are present or predicted."""
    confusion = confusion_matrix(labels, probabilities.argmax(1), probabilities.shape[1])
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


def per_class(labels: np.ndarray, probabilities: np.ndarray, names: Sequence[str]) -> dict[str, Scores]:
    confusion = confusion_matrix(labels, probabilities.argmax(1), len(names))
    table = class_scores(confusion)
    return {
        name: {**{key: float(values[index]) for key, values in table.items()}, "support": int(confusion[index].sum())}
        for index, name in enumerate(names)
    }
