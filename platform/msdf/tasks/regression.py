"""One number for each text. The model learns it standardised, and answers in the user's own units."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from msdf.errors import UserError
from msdf.tasks.intervals import Measurement, bootstrap
from msdf.tasks.metrics import rank_shares
from msdf.tasks.task import Loss, Metric, Scores, Targets, Task

if TYPE_CHECKING:
    import torch
    from scipy.sparse import csr_matrix

    from msdf.config.schema import DataConfig, TrainConfig
    from msdf.data.rows import Rows

_MOST_STRATA, _STRATUM_ROWS = 10, 30


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    """0 where either side is constant."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / size) if (size := math.sqrt((first @ first) * (second @ second))) else 0.0


_SCORERS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "spearman": lambda true, predicted: _pearson(rank_shares(true), rank_shares(predicted)),
    "pearson": _pearson,
    "rmse": lambda true, predicted: math.sqrt(np.square(true - predicted).mean()),
    "mae": lambda true, predicted: float(np.abs(true - predicted).mean()),
}


def _score(metric: str, targets: np.ndarray, predictions: np.ndarray) -> float:
    return _SCORERS[metric](targets, predictions[:, 0].astype(np.float64))


@dataclass(frozen=True)
class Regression(Task):
    mean: float  # of the training file's scores
    spread: float

    metrics: ClassVar = {
        **dict.fromkeys(("spearman", "pearson"), Metric("max", (-1.0, 1.0), percent=False, graded=True)),
        **dict.fromkeys(("rmse", "mae"), Metric("min", (0.0, math.inf), percent=False, graded=True)),
    }
    default_metric = "spearman"
    headline_metrics = ("spearman", "pearson", "rmse", "mae")
    answer_types: ClassVar = {"value": "double"}
    baseline_name = "TF-IDF with ridge regression"
    problem_type = "regression"
    example_answer = "print(scores[:, 0])"

    @classmethod
    def evidence(cls, cells: Collection[str], config: DataConfig) -> str | None:
        from msdf.data.numbers import evidence_of_scores

        return None if config.label_names else evidence_of_scores(cells)

    @classmethod
    def read(cls, files: Mapping[str, Rows], config: DataConfig, notes: list[str]) -> tuple[Self, dict[str, Targets]]:
        from msdf.data.numbers import read_numbers

        targets = {split: read_numbers(rows, notes) for split, rows in files.items()}
        known = targets["train"].values[targets["train"].known]
        if len(np.unique(known)) < 2:
            train = files["train"]
            raise UserError(f"Column '{train.label_column}' of {train.name} needs two different scores to learn from.")
        return cls(["value"], float(known.mean()), float(known.std())), targets

    def read_new(
        self, rows: Rows, config: DataConfig, names: Mapping[str, str], notes: list[str]
    ) -> tuple[Self, Targets]:
        from msdf.data.numbers import read_numbers

        return self, read_numbers(rows, notes)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Quantiles of equal size."""
        count = min(max(len(targets) // _STRATUM_ROWS, 1), _MOST_STRATA)
        return targets.argsort(kind="stable").argsort() * count // len(targets)

    def loss(self, targets: np.ndarray, config: TrainConfig, device: torch.device) -> Loss:
        return lambda logits, values: (logits[:, 0] - ((values - self.mean) / self.spread).float()).square() / 2

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.double() * self.spread + self.mean

    def answers(self, predictions: np.ndarray) -> dict[str, list[Any]]:
        return {"value": predictions[:, 0].tolist()}

    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, 0]

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None]

    def row_losses(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return np.abs(predictions[:, 0] - targets)

    def built_in_scores(self, targets: np.ndarray, predictions: np.ndarray) -> Scores:
        return {metric: _score(metric, targets, predictions) for metric in self.metrics}

    def measure_built_in(self, targets: np.ndarray, predictions: np.ndarray, metric: str) -> Measurement:
        # The imagined bad row misses by the worst error seen, or by two standard deviations.
        worst, rows = max(float(np.abs(targets - predictions[:, 0]).max()), 2 * self.spread), len(targets) + 1
        value = _score(metric, targets, predictions)
        if metric == "rmse":
            fall, rise = value / (2 * rows), math.sqrt(value**2 + (worst**2 - value**2) / rows) - value
        else:
            fall, rise = (value / rows, (worst - value) / rows) if metric == "mae" else (2 / rows, (1 - value) / rows)
        return bootstrap(partial(_score, metric), targets, predictions, fall, rise)

    def unit(self, metric: str) -> float:
        return self.spread if metric in ("rmse", "mae") else super().unit(metric)

    def fit_baseline(self, features: csr_matrix, targets: np.ndarray) -> Callable[[csr_matrix], np.ndarray]:
        from sklearn.linear_model import Ridge

        if not features.shape[1]:
            return lambda unseen: np.full((unseen.shape[0], 1), targets.mean())
        model = Ridge().fit(features, targets - self.mean)  # which it holds in float32
        return lambda unseen: model.predict(unseen).astype(np.float64)[:, None] + self.mean

    def mistakes(self, targets: np.ndarray, predictions: np.ndarray, most: int) -> dict[int, dict[str, str]]:
        errors = predictions[:, 0] - targets
        return {
            row: {
                "Score": f"{targets[row]:g}",
                "Predicted": f"{predictions[row, 0]:.4g}",
                "Off by": f"{errors[row]:+.3g}",
            }
            for row in np.argsort(-np.abs(errors), kind="stable")[:most].tolist()
        }
