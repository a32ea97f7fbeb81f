"""Precision and recall at every threshold, and the threshold to choose."""

from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    """From the highest threshold down. A score at or above the threshold is claimed."""

    thresholds: np.ndarray  # halfway to the next lower score
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, scores: np.ndarray) -> "Curve":
        order = np.argsort(-scores, axis=None, kind="stable")
        ordered = scores.ravel()[order]
        ends = np.append(np.flatnonzero(np.diff(ordered)), len(order) - 1)
        hits, claimed = truth.ravel()[order].cumsum()[ends], ordered[ends]
        lower = np.append(claimed[1:], 0).astype(claimed.dtype)
        halfway = (claimed + lower) / 2
        return cls(np.where(halfway > lower, halfway, claimed), hits / (ends + 1), hits / max(hits[-1], 1))

    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def recall_at(self, precision: float) -> float:
        return float(self.recall[self.precision >= precision].max(initial=0))

    def threshold(self, least_precision: float | None = None) -> float:
        """That of the best F1, or of the best recall at that precision, or as near to it as any comes."""
        if not self.recall[-1]:
            return 0.5
        if least_precision is None:
            merit = self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        else:
            merit = self.recall * (self.precision >= min(least_precision, self.precision.max()))
        return float(self.thresholds[merit.argmax()])
