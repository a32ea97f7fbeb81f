"""A whole task in one file. test_task.py puts it on the path of msdf.tasks, and changes nothing else."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from msdf.tasks.intervals import BlindSpots, Measurement
from msdf.tasks.task import Metric, Targets, Task


def _numbers(rows):
    values = np.array([*map(float, rows.values), math.nan], np.float32)[rows.codes]  # an empty cell has code -1
    return Targets(values, ~np.isnan(values))


@dataclass(frozen=True)
class ToyRegression(Task):
    mean: float
    spread: float

    metrics: ClassVar = {name: Metric("min", (0, math.inf), percent=False, graded=True) for name in ("mae", "mse")}
    default_metric = "mae"
    problem_type = "regression"
    headline_metrics = ("mae", "mse")
    answer_types: ClassVar = {"value": "double"}
    baseline_name = "TF-IDF with ridge regression"

    @classmethod
    def read(cls, files, config, notes):
        targets = {split: _numbers(rows) for split, rows in files.items()}
        values = targets["train"].values
        return cls(["value"], float(np.nanmean(values)), float(np.nanstd(values))), targets

    def read_new(self, rows, config, names, notes):
        return self, _numbers(rows)

    def strata(self, targets):
        return (targets > self.mean).astype(int)

    def loss(self, targets, config, device):
        return lambda logits, values: (logits[:, 0] - (values - self.mean) / self.spread) ** 2

    def predictions(self, logits):
        return logits * self.spread + self.mean

    def answers(self, predictions):
        return {"value": predictions[:, 0].tolist()}

    def decisions(self, predictions):
        return predictions[:, 0]

    def ideal(self, targets):
        return targets[:, None]

    def row_losses(self, targets, predictions):
        return abs(predictions[:, 0] - targets)

    def built_in_scores(self, targets, predictions):
        return {metric: self.measure(targets, predictions, metric).value for metric in self.metrics}

    def measure_built_in(self, targets, predictions, metric):
        errors = np.abs(predictions[:, 0] - targets).astype(float) ** (2 if metric == "mse" else 1)
        value, rows = float(errors.mean()), len(errors) + 1
        return Measurement(value, errors - value, BlindSpots(value, value, value / rows, (errors.max() - value) / rows))

    def fit_baseline(self, features, targets):
        from sklearn.linear_model import Ridge

        model = Ridge().fit(features, targets)
        return lambda unseen: model.predict(unseen)[:, None]
