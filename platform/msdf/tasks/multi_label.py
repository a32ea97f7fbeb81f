"""Any number of labels for each text. Targets are rows of 0 and 1, and each label has a probability of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from msdf.tasks.influence import Tally, class_mean_blind_spots
from msdf.tasks.intervals import Measurement, bootstrap
from msdf.tasks.metrics import count_scores, fit_temperature, per_class
from msdf.tasks.task import Loss, Metric, Scores, Targets, Task
from msdf.tasks.thresholds import Curve

if TYPE_CHECKING:
    import torch
    from scipy.sparse import csr_matrix

    from msdf.config.schema import DataConfig, TrainConfig
    from msdf.data.rows import Rows

_SMALLEST_STRATUM = 10


def _claims(predictions: np.ndarray) -> np.ndarray:
    return predictions[:, :-1] >= predictions[:, -1:]


def _counts(targets: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """Each label's hits, rows and claims."""
    return np.array([(claims & (targets > 0)).sum(0), targets.sum(0), claims.sum(0)], np.int64)


def _decision_scores(targets: np.ndarray, claims: np.ndarray) -> Scores:
    """Macro means cover the labels that are present or claimed."""
    counts = _counts(targets, claims)
    seen = counts.any(0)
    scores = {f"micro_{name}": float(value) for name, value in count_scores(*counts.sum(1)).items()}
    scores |= {f"macro_{name}": float(each.sum() / max(seen.sum(), 1)) for name, each in count_scores(*counts).items()}
    return scores | {"accuracy": float((claims == targets).all(1).mean())}


@dataclass(frozen=True)
class MultiLabel(Task):
    separator: str | None = None  # of the training file's cells, unless they are lists

    metrics: ClassVar = {
        **{f"{mean}_{name}": Metric() for mean in ("micro", "macro") for name in ("f1", "precision", "recall")},
        "accuracy": Metric(),
        "loss": Metric("min", (0.0, math.inf), percent=False, graded=True),
    }
    default_metric = "micro_f1"
    headline_metrics = ("micro_f1", "micro_precision", "micro_recall", "macro_f1", "accuracy", "loss")
    answer_types: ClassVar = {"labels": "string"}
    baseline_name = "TF-IDF with logistic regression"
    problem_type = "multi_label_classification"
    example_answer = "print([labels[row >= threshold].tolist() for row in scores])"
    has_threshold = True
    batches_an_output = 10  # a row has few of the labels, and says little of the others

    @classmethod
    def evidence(cls, cells: Collection[str], config: DataConfig) -> str | None:
        from msdf.data.label_sets import evidence_of_sets

        return evidence_of_sets(cells, config)

    @classmethod
    def read(cls, files: Mapping[str, Rows], config: DataConfig, notes: list[str]) -> tuple[Self, dict[str, Targets]]:
        from msdf.data.label_sets import read_label_sets

        labels, separator, targets = read_label_sets(files, config, notes)
        return cls(labels, separator), targets

    def read_new(
        self, rows: Rows, config: DataConfig, names: Mapping[str, str], notes: list[str]
    ) -> tuple[Self, Targets]:
        from msdf.data.label_sets import read_known_sets

        labels, targets = read_known_sets(rows, config, self.labels, self.separator, names, notes)
        return replace(self, labels=labels), targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label. Rows with none, and those of small strata, share the last."""
        rarest_first = targets.sum(0).argsort(kind="stable")
        strata = np.where(targets.any(1), rarest_first[targets[:, rarest_first].argmax(1)], self.outputs)
        return np.where(np.bincount(strata)[strata] < _SMALLEST_STRATUM, self.outputs, strata)

    def stratum_name(self, stratum: int) -> str:
        return [*self.labels, "rare or no labels"][stratum]

    def loss(self, targets: np.ndarray, config: TrainConfig, device: torch.device) -> Loss:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return lambda logits, truth: binary_cross_entropy_with_logits(logits, truth.float(), reduction="none").sum(1)

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    def temperature(self, targets: np.ndarray, logits: np.ndarray) -> float:
        against = np.where(targets, -logits, logits).astype(np.float64)
        return fit_temperature(lambda scale: np.logaddexp(0, scale * against).sum())

    def threshold(self, targets: np.ndarray, predictions: np.ndarray) -> float:
        """One for all labels, at the best micro F1: most labels have too few validation rows for one of their own."""
        return Curve.of(targets, predictions[:, : self.outputs]).threshold()

    def answers(self, predictions: np.ndarray) -> dict[str, list[Any]]:
        labels = self.typed_labels
        return {"labels": [[labels[index] for index in np.flatnonzero(row)] for row in _claims(predictions)]}

    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        return _claims(predictions).astype(np.int64)

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        return self.with_threshold(np.where(targets, 0.999, 0.001), 0.5)

    def row_losses(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        right = np.where(targets, predictions[:, :-1], 1 - predictions[:, :-1])
        return -np.log(np.maximum(right, 1e-7), dtype=np.float64).sum(1)

    def built_in_scores(self, targets: np.ndarray, predictions: np.ndarray) -> Scores:
        loss = float(self.row_losses(targets, predictions).mean())
        return _decision_scores(targets, _claims(predictions)) | {"loss": loss}

    def measure_built_in(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement:
        rows = len(targets) + 1
        if metric == "loss":
            losses = self.row_losses(targets, predictions)
            return bootstrap(lambda _, each: each.mean(), targets, losses, losses.mean() / rows, losses.max() / rows)
        claims = _claims(predictions)
        value = _decision_scores(targets, claims)[metric]
        steps = value / rows, (1 - value) / rows
        measured = bootstrap(lambda *sample: _decision_scores(*sample)[metric], targets, claims, *steps)
        if not metric.startswith("macro"):
            return measured
        # Blind spots as for classes: a label with nothing under its ratio lies anywhere, and small counts are biased.
        hits, support, claimed = _counts(targets, claims)
        return replace(measured, blind=class_mean_blind_spots(Tally(hits, support - hits, claimed - hits), metric))

    def evaluate(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> dict[str, Any]:
        return super().evaluate(targets, self.padded(predictions), metric)

    def fit_baseline(self, features: csr_matrix, targets: np.ndarray) -> Callable[[csr_matrix], np.ndarray]:
        from sklearn.linear_model import LogisticRegression

        prior = (targets.sum(0) + 1) / (len(targets) + 2)
        models = {
            index: LogisticRegression(C=20, solver="liblinear", dual=True, random_state=0).fit(features, column)
            for index, column in enumerate(targets.T)
            if features.shape[1] and column.any() and not column.all()
        }

        def predict(unseen: csr_matrix) -> np.ndarray:
            probabilities = np.tile(prior, (unseen.shape[0], 1))
            for index, model in models.items():
                probabilities[:, index] = model.predict_proba(unseen)[:, 1]
            return probabilities

        return predict

    def describe(self) -> str:
        return f"{self.outputs:,} labels"

    def per_class(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, Scores]:
        hits, support, claimed = _counts(targets, _claims(predictions))
        return per_class(hits, support, claimed, self.labels)

    def mistakes(self, targets: np.ndarray, predictions: np.ndarray, most: int) -> dict[int, dict[str, str]]:
        claims, losses, names = _claims(predictions), self.row_losses(targets, predictions), np.array(self.labels)
        wrong = np.flatnonzero((claims != targets).any(1))
        return {
            row: {
                "Labels": ", ".join(names[targets[row] > 0]) or "none",
                "Predicted": ", ".join(names[claims[row]]) or "none",
                "Loss": f"{losses[row]:.1f}",
            }
            for row in wrong[np.argsort(-losses[wrong], kind="stable")[:most]].tolist()
        }
