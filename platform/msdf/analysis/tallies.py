"""A macro or weighted score as a function of three counts for each class."""

from typing import NamedTuple

import numpy as np


class Tally(NamedTuple):
    hits: np.ndarray
    misses: np.ndarray
    false_claims: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, predicted: np.ndarray, classes: int) -> "Tally":
        right = labels == predicted
        sides = labels[right], labels[~right], predicted[~right]
        return cls(*(np.bincount(rows, minlength=classes) for rows in sides))

    def plus(self, hits: float | np.ndarray = 0, misses: int = 0, false_claims: int = 0) -> "Tally":
        """The counts with the same change made to every class."""
        return Tally(self.hits + hits, self.misses + misses, self.false_claims + false_claims)

    def errors(self, metric: str) -> np.ndarray:
        """What each class's score sets against its hits."""
        if metric.endswith("f1"):
            return (self.misses + self.false_claims) / 2
        return self.misses if metric.endswith("recall") else self.false_claims

    def scores(self, metric: str, empty: float = 0.0) -> np.ndarray:
        """Each class's score, or `empty` where the ratio has nothing under it."""
        under = self.hits + self.errors(metric)
        return np.divide(self.hits, under, out=np.full(len(under), empty), where=under > 0)

    def terms(self, metric: str) -> np.ndarray:
        """What each class adds to the numerator and to the denominator of the mean over classes."""
        support = self.hits + self.misses
        weights = support if metric.startswith("weighted") else support + self.false_claims > 0
        return np.array([self.scores(metric) * weights, weights])
