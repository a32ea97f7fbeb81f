"""One class for each text. Targets are indices into `labels`, and predictions are class probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from msdf.errors import UserError, nearest
from msdf.tasks import influence, metrics
from msdf.tasks.intervals import Measurement
from msdf.tasks.task import Loss, Metric, Scores, Targets, Task

if TYPE_CHECKING:
    import torch
    from scipy.sparse import csr_matrix

    from msdf.config.schema import DataConfig, TrainConfig
    from msdf.data.rows import Rows


class Classification(Task):
    metrics: ClassVar = {
        "accuracy": Metric(),
        **{f"{mean}_{name}": Metric() for mean in ("macro", "weighted") for name in ("f1", "precision", "recall")},
        "auc": Metric(percent=False, graded=True),
        "loss": Metric("min", (0.0, math.inf), percent=False, graded=True),
    }
    default_metric = "macro_f1"
    headline_metrics = ("accuracy", "macro_f1", "macro_precision", "macro_recall", "auc", "loss")
    answer_types: ClassVar = {"label": "string", "confidence": "double"}
    baseline_name = "TF-IDF with logistic regression"
    problem_type = "single_label_classification"
    example_answer = "print(labels[scores.argmax(1)])"
    cells_are_classes = True

    @classmethod
    def read(cls, files: Mapping[str, Rows], config: DataConfig, notes: list[str]) -> tuple[Self, dict[str, Targets]]:
        from msdf.data.labels import read_classes

        labels, targets = read_classes(files, config, notes)
        return cls(labels), targets

    def read_new(
        self, rows: Rows, config: DataConfig, names: Mapping[str, str], notes: list[str]
    ) -> tuple[Self, Targets]:
        from msdf.data.labels import read_known_classes

        labels, targets = read_known_classes(rows, config, self.labels, names, notes)
        return replace(self, labels=labels), targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def stratum_name(self, stratum: int) -> str:
        return self.labels[stratum]

    def check_training_targets(self, targets: np.ndarray) -> None:
        if len(left := np.flatnonzero(np.bincount(targets))) < 2:
            raise UserError(
                f"Only one class, '{self.labels[left[0]]}', is left once the texts that are also in validation or test "
                "are dropped from training. Give splits with different rows."
            )

    def train_defaults(self, targets: np.ndarray, config: TrainConfig) -> dict[str, Any]:
        if config.imbalance is None and config.rare_class is None:
            return {}
        counts = {self.labels[index]: rows for index, rows in enumerate(np.bincount(targets).tolist()) if rows}
        rare = min(counts, key=counts.__getitem__) if config.rare_class is None else config.rare_class
        if rare not in counts:
            raise UserError(f"train.rare_class: no training row is '{rare}'.{nearest(rare, counts)}")
        return {"train.rare_class": rare}

    def training_rows(self, targets: np.ndarray, config: TrainConfig) -> np.ndarray | None:
        """The rows left once `train.imbalance` has thinned the rare class."""
        if config.imbalance is None:
            return None
        assert config.rare_class is not None
        random = np.random.default_rng([config.seed or 0, 1])
        is_rare = targets == self.labels.index(config.rare_class)
        rare, others = (random.permutation(np.flatnonzero(side)) for side in (is_rare, ~is_rare))
        if len(np.unique(targets)) > 2:
            rare = rare[: max(round(len(rare) / config.imbalance), 1)]
        else:
            rare = rare[: max(round(len(others) / config.imbalance), 1)]
            others = others[: round(len(rare) * config.imbalance)]
        return np.sort(np.concatenate([rare, others]))

    def sampling_weights(self, targets: np.ndarray, config: TrainConfig) -> np.ndarray | None:
        return self._class_weights(targets)[targets] if config.remedy == "balanced_sampling" else None

    def loss(self, targets: np.ndarray, config: TrainConfig, device: torch.device) -> Loss:
        import torch

        weights = torch.tensor(self._class_weights(targets), dtype=torch.float32, device=device)

        def row_losses(logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
            losses = torch.nn.functional.cross_entropy(logits, classes.long(), reduction="none")
            if config.remedy == "class_weights":
                return losses * weights[classes]
            if config.remedy == "focal":
                return losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** config.focal_gamma
            return losses

        return row_losses

    def _class_weights(self, targets: np.ndarray) -> np.ndarray:
        """Weights that give each class an equal share of the rows' total, with a mean of 1 over rows."""
        counts = np.bincount(targets, minlength=self.outputs)
        return len(targets) / (np.count_nonzero(counts) * np.maximum(counts, 1))

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(1)

    def temperature(self, targets: np.ndarray, logits: np.ndarray) -> float:
        margins = logits.astype(np.float64) - logits.max(1, keepdims=True)
        right = margins[np.arange(len(targets)), targets].sum()
        return metrics.fit_temperature(lambda scale: np.log(np.exp(scale * margins).sum(1)).sum() - scale * right)

    def probabilities(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def predicted(self, predictions: np.ndarray) -> np.ndarray:
        """Each row's class."""
        return predictions.argmax(1)

    def answers(self, predictions: np.ndarray) -> dict[str, list[Any]]:
        labels, predicted = self.typed_labels, self.predicted(predictions)
        confidence = predictions[np.arange(len(predicted)), predicted]
        return {"label": [labels[index] for index in predicted], "confidence": confidence.tolist()}

    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        return np.array(self.typed_labels)[self.predicted(predictions)]

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        certain = (
            np.eye(self.outputs, dtype=np.float32)[targets] * 0.999 + 0.001 / self.outputs
        )  # a logarithm is finite
        return self.with_threshold(certain, 0.5) if self.has_threshold else certain

    def row_losses(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return metrics.row_losses(targets, predictions)

    def built_in_scores(self, targets: np.ndarray, predictions: np.ndarray) -> Scores:
        return metrics.score(targets, self.probabilities(predictions), self.predicted(predictions))

    def measure_built_in(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement:
        return influence.measure(targets, self.probabilities(predictions), metric, self.predicted(predictions))

    def evaluate(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> dict[str, Any]:
        return super().evaluate(targets, self.padded(predictions), metric)

    def fit_baseline(self, features: csr_matrix, targets: np.ndarray) -> Callable[[csr_matrix], np.ndarray]:
        from sklearn.linear_model import LogisticRegression

        prior = (np.bincount(targets, minlength=self.outputs) + 1) / (len(targets) + self.outputs)
        if not features.shape[1] or len(np.unique(targets)) < 2:
            return lambda unseen: np.tile(prior, (unseen.shape[0], 1))
        model = LogisticRegression(C=20, solver="newton-cg", tol=1e-4, max_iter=15).fit(features, targets)

        def predict(unseen: csr_matrix) -> np.ndarray:
            probabilities = np.tile(prior, (unseen.shape[0], 1))  # a class that train lacks keeps its small prior
            probabilities[:, model.classes_] = model.predict_proba(unseen) * prior[model.classes_].sum()
            return probabilities

        return predict

    def describe(self) -> str:
        return f"{self.outputs:,} classes"

    def per_class(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, Scores]:
        confusion = self.confusion(targets, predictions)
        return metrics.per_class(np.diag(confusion), confusion.sum(1), confusion.sum(0), self.labels)

    def confusion(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return metrics.confusion_matrix(targets, self.predicted(predictions), self.outputs)

    def mistakes(self, targets: np.ndarray, predictions: np.ndarray, most: int) -> dict[int, dict[str, str]]:
        predicted = self.predicted(predictions)
        confidence = predictions[np.arange(len(predicted)), predicted]
        wrong = np.flatnonzero(predicted != targets)
        # Confidence saturates at 1, and then the loss still tells the rows apart.
        order = np.lexsort((-metrics.row_losses(targets, predictions)[wrong], -confidence[wrong]))
        return {
            row: {
                "Label": self.labels[targets[row]],
                "Predicted": self.labels[predicted[row]],
                "Confidence": f"{confidence[row]:.1%}",
            }
            for row in wrong[order[:most]].tolist()
        }
