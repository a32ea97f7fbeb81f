"""Which rows a trial trains on, and in what order."""

import numpy as np

from msdf.config.schema import TrainConfig

PROBE_ROWS = 1000


def training_rows(labels: np.ndarray, classes: list[str], config: TrainConfig) -> np.ndarray:
    """Every row, or the rows left once `train.imbalance` has thinned the rare class."""
    if config.imbalance is None:
        return np.arange(len(labels))
    assert config.rare_class is not None
    random = np.random.default_rng([config.seed or 0, 1])
    is_rare = labels == classes.index(config.rare_class)
    rare, others = (random.permutation(np.flatnonzero(side)) for side in (is_rare, ~is_rare))
    if len(np.unique(labels)) > 2:
        rare = rare[: max(round(len(rare) / config.imbalance), 1)]
    else:
        rare = rare[: max(round(len(others) / config.imbalance), 1)]
        others = others[: round(len(rare) * config.imbalance)]
    return np.sort(np.concatenate([rare, others]))


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Weights that give each class an equal share of the rows' total, with a mean of 1 over rows."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def epoch_order(rows: np.ndarray, labels: np.ndarray, config: TrainConfig, epoch: int) -> np.ndarray:
    """Depends on the seed and the epoch alone, so a resumed trial and every worker see the same batches."""
    random = np.random.default_rng([config.seed or 0, 2, epoch])
    if config.remedy != "balanced_sampling":
        return random.permutation(rows)
    weights = class_weights(labels[rows], 0)[labels[rows]]
    return random.choice(rows, len(rows), p=weights / weights.sum())


def probe_rows(labels: np.ndarray) -> np.ndarray:
    """The fixed, stratified part of the validation split on which pruning compares trials."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return np.sort(by_class[np.linspace(0, len(labels) - 1, min(len(labels), PROBE_ROWS)).round().astype(int)])
