"""Classification in which one class matters, `data.positive`. It is the answer wherever it reaches a threshold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from msdf.errors import UserError, nearest
from msdf.tasks import metrics
from msdf.tasks.classification import Classification
from msdf.tasks.intervals import BlindSpots, Measurement, bootstrap
from msdf.tasks.task import Metric, Scores, Targets
from msdf.tasks.thresholds import Curve

if TYPE_CHECKING:
    from msdf.config.schema import DataConfig
    from msdf.data.rows import Rows

_DECIDED = ("f1", "precision", "recall")
_OWN = (*_DECIDED, "average_precision", "recall_at_precision")


@dataclass(frozen=True)
class PositiveClass(Classification):
    positive: int = 0
    min_precision: float | None = None

    metrics: ClassVar = dict.fromkeys(_OWN, Metric()) | Classification.metrics
    default_metric = "f1"
    headline_metrics = (*_DECIDED, "average_precision", "accuracy", "loss")
    has_threshold = True
    variant_of = "classification"
    example_answer = (
        'positive = about["labels"].index(about["positive"])\n'
        "scores[:, positive] = np.where(scores[:, positive] >= threshold, 2, -1)\n"
        "print(labels[scores.argmax(1)])"
    )

    @classmethod
    def read(cls, files: Mapping[str, Rows], config: DataConfig, notes: list[str]) -> tuple[Self, dict[str, Targets]]:
        task, targets = super().read(files, config, notes)
        given = str(config.positive)
        if (name := targets["train"].names.get(given, given)) not in targets["train"].counts:
            raise UserError(f"data.positive: no training row is '{name}'.{nearest(name, task.labels)}")
        return replace(task, positive=task.labels.index(name), min_precision=config.min_precision), targets

    def threshold(self, targets: np.ndarray, predictions: np.ndarray) -> float:
        return self._curve(targets, predictions).threshold(self.min_precision)

    def probabilities(self, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, :-1]

    def predicted(self, predictions: np.ndarray) -> np.ndarray:
        others = self.probabilities(predictions).copy()
        others[:, self.positive] = -1
        return np.where(predictions[:, self.positive] >= predictions[:, -1], self.positive, others.argmax(1))

    def built_in_scores(self, targets: np.ndarray, predictions: np.ndarray) -> Scores:
        own = (metric for metric in _OWN if self.min_precision or metric != "recall_at_precision")
        scores = {metric: self._score(targets, predictions, metric) for metric in own}
        return scores | super().built_in_scores(targets, predictions)

    def measure_built_in(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement:
        if metric not in _OWN:
            return super().measure_built_in(targets, predictions, metric)
        value, sides = self._score(targets, predictions, metric), (targets, self.predicted(predictions))
        rows = int((sides[metric == "precision"] == self.positive).sum())
        steps = value / (rows + 1), (1 - value) / (rows + 1)
        measured = bootstrap(lambda *sample: self._score(sample[0], sample[1], metric), targets, predictions, *steps)
        if not rows:
            return replace(measured, blind=BlindSpots(0.0, 1.0, 0.0, 0.0, (1.0,)))
        if metric != "recall_at_precision":
            return measured
        # A few wrong rows decide where the curve is cut, which resampling cannot show. So precision gets its own error.
        curve = self._curve(targets, predictions)
        claimed = rows * curve.recall / np.maximum(curve.precision, 1e-12)
        surely, maybe = metrics.share_bounds(rows * curve.recall, np.maximum(claimed, 1))
        low, high = (curve._replace(precision=each).recall_at(self.min_precision or 1) for each in (surely, maybe))
        return replace(measured, blind=replace(measured.blind, low=min(low, value), high=max(high, value)))

    def _curve(self, targets: np.ndarray, predictions: np.ndarray) -> Curve:
        return Curve.of(targets == self.positive, predictions[:, self.positive])

    def _score(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> float:
        if metric in _DECIDED:
            truth, claims = targets == self.positive, predictions[:, self.positive] >= predictions[:, -1]
            return float(metrics.count_scores((truth & claims).sum(), truth.sum(), claims.sum())[metric])
        curve = self._curve(targets, predictions)
        return curve.average_precision() if metric == "average_precision" else curve.recall_at(self.min_precision or 1)

    def describe(self) -> str:
        return f"{super().describe()}, of which '{self.labels[self.positive]}' is positive"
