"""Where a model goes wrong: its confusion matrix, its weakest classes and its most confident mistakes."""

from dataclasses import dataclass

import numpy as np

from msdf.analysis.table import Table
from msdf.analysis.wording import metric_heading, number, one_line
from msdf.search.view import Rows
from msdf.tasks.metrics import confusion_matrix, per_class, row_losses

MOST_CLASSES_IN_MATRIX = 16
MOST_MISTAKES = 15


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[int]]  # true classes down; where classes are left out, a last column holds them all
    left_out: int


def confusion(rows: Rows, probabilities: np.ndarray, names: list[str]) -> Confusion:
    matrix = confusion_matrix(rows.labels, probabilities.argmax(1), len(names))
    if len(names) <= MOST_CLASSES_IN_MATRIX:
        return Confusion(names, matrix.tolist(), 0)
    shown = _most_confused(matrix)
    inside = matrix[np.ix_(shown, shown)]
    counts = np.column_stack([inside, matrix[shown].sum(1) - inside.sum(1)])
    return Confusion([names[index] for index in shown], counts.tolist(), len(names) - len(shown))


def _most_confused(matrix: np.ndarray) -> list[int]:
    """The classes of the commonest mix-ups, each next to the one that it is taken for."""
    true, predicted = np.nonzero(matrix - np.diag(np.diag(matrix)))
    order = np.argsort(-matrix[true, predicted], kind="stable")
    in_pairs = np.column_stack([true[order], predicted[order]]).ravel().tolist()
    return list(dict.fromkeys([*in_pairs, *range(len(matrix))]))[:MOST_CLASSES_IN_MATRIX]


def class_table(rows: Rows, probabilities: np.ndarray, names: list[str]) -> Table:
    """The classes that have rows, weakest first."""
    metrics = ("precision", "recall", "f1")
    classes = sorted(per_class(rows.labels, probabilities, names).items(), key=lambda item: item[1]["f1"])
    return Table(
        ["Class", "Rows", *map(metric_heading, metrics)],
        [
            [one_line(name, 80), f"{scores['support']:,}", *(number(metric, scores[metric]) for metric in metrics)]
            for name, scores in classes
            if scores["support"]
        ],
    )


def confident_mistakes(rows: Rows, probabilities: np.ndarray, names: list[str]) -> Table:
    predicted, confidence = probabilities.argmax(1), probabilities.max(1)
    wrong = np.flatnonzero(predicted != rows.labels)
    # Confidence saturates at 1, and then the loss still tells the rows apart.
    order = np.lexsort((-row_losses(rows.labels, probabilities)[wrong], -confidence[wrong]))
    return Table(
        ["Text", "Label", "Predicted", "Confidence"],
        [
            [
                one_line(rows.texts[row], 400),
                one_line(names[rows.labels[row]], 40),
                one_line(names[predicted[row]], 40),
                f"{confidence[row]:.1%}",
            ]
            for row in wrong[order[:MOST_MISTAKES]]
        ],
        text_columns=(0, 1, 2),
    )
