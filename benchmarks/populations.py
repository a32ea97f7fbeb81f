"""Made-up populations of rows and models, whose true scores are known exactly.

A population is a pool of rows for each class, weighted by the class's share. A test set draws from it with replacement.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, softmax

from msdf.tasks.metrics import row_losses
from msdf.tasks.task import Scores

POOL_ROWS, LEAST_POOL_ROWS = 30_000, 200


@dataclass(frozen=True)
class Case:
    classes: int
    rows: int
    recall: float  # of the largest class
    rare_recall: float | None = None  # of the rare classes, or of the smallest under Zipf's law
    rare_rows: float = 0  # expected in each rare class
    rare_classes: int = 1
    zipf: float = 0.0  # the exponent of the classes' sizes
    stratified: bool = False
    # A mistake goes to "any" class, to a "common" one or to the "next"; a "sure" one goes to any, and looks just like a
    # right answer. "bayes" is a calibrated model instead, for which the recalls only set how far apart the classes lie.
    mistakes: str = "common"
    sharpness: float = 1.0  # multiplies the logits: above 1, the model is overconfident

    @property
    def shares(self) -> np.ndarray:
        shares = np.arange(1.0, self.classes + 1) ** -self.zipf
        if self.rare_rows:
            rare, common = self.rare_rows / self.rows, shares[: -self.rare_classes]
            return np.append(common / common.sum() * (1 - rare * self.rare_classes), [rare] * self.rare_classes)
        return shares / shares.sum()

    @property
    def recalls(self) -> np.ndarray:
        rare = self.recall if self.rare_recall is None else self.rare_recall
        if self.rare_rows:
            return np.repeat([self.recall, rare], [self.classes - self.rare_classes, self.rare_classes])
        return np.linspace(self.recall, rare, self.classes)


class Population:
    def __init__(self, case: Case, random: np.random.Generator) -> None:
        self.case, self.random = case, random
        shares = case.shares
        if case.stratified and shares.min() * case.rows >= 1:
            shares = self._quotas(shares, 0.5) / case.rows  # the population is the one that the split mirrors
        self.shares = shares
        self.sizes = LEAST_POOL_ROWS + (POOL_ROWS * shares).astype(int)
        self.labels = np.repeat(np.arange(case.classes), self.sizes)
        self.weights = (shares / self.sizes)[self.labels]

    def draw(self) -> np.ndarray:
        """The rows of one test set."""
        case, random = self.case, self.random
        counts = self._quotas(self.shares, random.random()) if case.stratified else None
        counts = random.multinomial(case.rows, self.shares) if counts is None else counts
        return np.repeat(self.sizes.cumsum() - self.sizes, counts) + random.integers(np.repeat(self.sizes, counts))

    def _quotas(self, shares: np.ndarray, offset: float) -> np.ndarray:
        return np.diff(np.floor(shares.cumsum() * self.case.rows + offset), prepend=0).astype(int)

    def model(self, rare_recall: float | None = None) -> np.ndarray:
        """Probabilities for every row."""
        case = self.case if rare_recall is None else replace(self.case, rare_recall=rare_recall)
        logits = self._calibrated(case) if case.mistakes == "bayes" else self._planted(case)
        return softmax(case.sharpness * logits, axis=1).astype(np.float32)

    def _calibrated(self, case: Case) -> np.ndarray:
        apart = np.maximum(0.2, 1.3 * ndtri(case.recalls) + np.sqrt(np.log(case.classes / 2) * 1.3))
        seen = self.random.normal(size=(len(self.labels), case.classes))
        seen[np.arange(len(seen)), self.labels] += apart[self.labels]
        return seen * apart - apart**2 / 2 + np.log(self.shares)

    def _planted(self, case: Case) -> np.ndarray:
        random, labels, rows = self.random, self.labels, np.arange(len(self.labels))
        pull = np.log(self.shares) if case.mistakes == "common" else 0
        lures = random.gumbel(size=(len(rows), case.classes)) + pull
        lures[rows, labels] = -np.inf
        wrong = (labels + 1) % case.classes if case.mistakes == "next" else lures.argmax(1)
        right = random.random(len(rows)) < case.recalls[labels]
        logits = random.normal(size=lures.shape)
        if case.mistakes == "sure":
            lead = random.uniform(3, 4, len(rows))
        else:
            logits[rows, labels] += 2 * (random.random(len(rows)) < 0.8)  # the label is often the runner-up
            lead = random.gamma(np.where(right, 4, 2), 1.0) + 0.01
        logits[rows, np.where(right, labels, wrong)] = logits.max(1) + lead
        return logits

    def twin(self, model: np.ndarray, share: float) -> np.ndarray:
        """A model with the very same true scores, whose answers are shuffled within each class on a share of rows."""
        moved = np.flatnonzero(self.random.random(len(model)) < share)
        twin = model.copy()
        twin[moved] = model[moved[np.argsort(self.labels[moved] + self.random.random(len(moved)))]]
        return twin

    def rival(self, model: np.ndarray) -> np.ndarray:
        """A model whose recall of the rare classes, or of the smaller half, is another by up to 0.3."""
        case, recall = self.case, self.case.recalls[-1]
        other = self.model(rare_recall=recall - 0.3 if recall > 0.6 else recall + 0.3)
        first = case.classes - case.rare_classes if case.rare_rows else case.classes // 2
        return np.where((self.labels >= first)[:, None], other, self.twin(model, 0.3))

    def truth(self, model: np.ndarray) -> Scores:
        labels, weights, predicted = self.labels, self.weights, model.argmax(1)
        hits = np.bincount(labels, weights * (labels == predicted))
        claimed = np.bincount(predicted, weights, self.case.classes)
        scores = {"accuracy": hits.sum(), "loss": weights @ row_losses(labels, model)}
        for name, under in {"recall": self.shares, "precision": claimed, "f1": (self.shares + claimed) / 2}.items():
            by_class = hits / np.maximum(under, 1e-300)
            scores |= {f"macro_{name}": by_class.mean(), f"weighted_{name}": by_class @ self.shares}
        scores["auc"] = np.mean([self._area(model[:, label], labels == label) for label in range(self.case.classes)])
        return {name: round(float(value), 12) for name, value in scores.items()}

    def _area(self, scores: np.ndarray, inside: np.ndarray) -> float:
        order = scores[~inside].argsort()
        outside, below = scores[~inside][order], np.append(0, self.weights[~inside][order].cumsum())
        return np.mean([below[outside.searchsorted(scores[inside], side)] for side in ("left", "right")]) / below[-1]


def random_case(family: str, random: np.random.Generator) -> Case:
    """One of the hard cases: "rare" classes, "many" classes, or "few" even classes with few rows or few mistakes."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    common = {
        "stratified": pick(False, True),
        "mistakes": pick("any", "common", "next", "sure", "bayes"),
        "sharpness": pick(1.0, 1.0, 3.0),
    }
    if family == "rare":
        classes, rare_rows = pick(2, 2, 2, 3, 5, 10), pick(2, 3, 4, 6, 10, 20)
        rare_classes = pick(1, classes // 2)
        rows = max(pick(50, 200, 1_000, 3_000, 10_000), 4 * rare_rows * rare_classes)
        recalls = pick(0.8, 0.95, 0.99, 0.999), pick(0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
        return Case(classes, rows, *recalls, rare_rows, rare_classes, **common)
    if family == "many":
        recall = pick(0.05, 0.3, 0.6, 0.8, 0.9, 0.97, 0.999)
        classes, rows = pick(20, 40, 77, 77, 150), pick(100, 200, 500, 1_000, 3_080)
        return Case(classes, rows, recall, recall * pick(1, 1, 0.4), zipf=pick(0, 0, 0.7, 1.2), **common)
    return Case(pick(2, 3, 4, 10), pick(20, 50, 150, 500, 3_000), pick(0.5, 0.7, 0.9, 0.97, 0.99, 0.999), **common)
