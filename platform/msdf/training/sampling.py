"""The order in which a trial takes its rows, the tokens that it drops, and the rows on which it is scored at a rung."""

import numpy as np

from msdf.config.schema import TrainConfig
from msdf.tasks.task import Task

RUNG_ROWS = 1000


def epoch_order(task: Task, rows: np.ndarray, labels: np.ndarray, config: TrainConfig, epoch: int) -> np.ndarray:
    """Depends on the seed and the epoch alone, so a resumed trial and every worker see the same batches."""
    random = np.random.default_rng([config.seed or 0, 2, epoch])
    weights = task.sampling_weights(labels[rows], config)
    return random.permutation(rows) if weights is None else random.choice(rows, len(rows), p=weights / weights.sum())


def rung_rows(strata: np.ndarray) -> np.ndarray:
    """The fixed, stratified part of the validation split on which pruning compares trials."""
    shuffled = np.random.default_rng(0).permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    return np.sort(by_stratum[np.linspace(0, len(strata) - 1, min(len(strata), RUNG_ROWS)).round().astype(int)])


def drop_tokens(
    ids: np.ndarray, lengths: np.ndarray, rows: np.ndarray, config: TrainConfig, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Leaves out `token_dropout` of the inner tokens. Seeded by row, so it is the same however a batch is divided."""
    if not config.token_dropout:
        return ids, lengths
    draws = [
        np.random.default_rng([config.seed or 0, 4, step, row]).random(n) for row, n in zip(rows, lengths, strict=True)
    ]
    kept, starts = np.concatenate(draws) >= config.token_dropout, np.cumsum(lengths) - lengths
    kept[starts] = kept[starts + lengths - 1] = kept[(ids == ids[0]) | (ids == ids[-1])] = (
        True  # which pairs and chunks also have inside
    )
    return ids[kept], np.add.reduceat(kept, starts, dtype=lengths.dtype)
