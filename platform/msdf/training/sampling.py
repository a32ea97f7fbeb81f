"""The order in which a trial takes its rows, the tokens that it drops, and the rows on which it is scored at a rung."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from msdf.config.schema import TrainConfig
from msdf.tasks.task import Task

RUNG_ROWS = 1000


def training_rows(task: Task, labels: np.ndarray, config: TrainConfig) -> np.ndarray:
    """`train.rows` keeps the strata's shares. With one seed, a smaller sample is part of each larger one."""
    chosen = task.training_rows(labels, config)
    rows = np.arange(len(labels)) if chosen is None else chosen
    if config.rows is None:
        return rows
    random, strata = np.random.default_rng([config.seed or 0, 5]), task.strata(labels[rows])
    order, sizes = np.lexsort((random.random(len(rows)), strata)), np.bincount(strata)
    ranks = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    turns = (ranks + random.random(len(rows))) / sizes[strata[order]] - (ranks == 0)  # one of each comes first
    return np.sort(rows[order[np.argsort(turns)[: config.rows]]])


def batches_from(
    task: Task, rows: np.ndarray, labels: np.ndarray, config: TrainConfig, step: int
) -> Iterator[np.ndarray]:
    """The rows of that step, and of each after it."""
    size = config.batch_size
    first, place = divmod(step, math.ceil(len(rows) / size))
    for epoch in itertools.count(first):
        order = epoch_order(task, rows, labels, config, epoch)
        yield from (order[start : start + size] for start in range(place * size * (epoch == first), len(rows), size))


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
    is_special = (ids == ids[0]) | (ids == ids[-1])  # which pairs and chunks also have inside
    kept[starts] = kept[starts + lengths - 1] = kept[is_special] = True
    return ids[kept], np.add.reduceat(kept, starts, dtype=lengths.dtype)
