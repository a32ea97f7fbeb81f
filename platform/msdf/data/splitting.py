"""Stratified, seeded splits and samples. They depend on the rows and the seed alone.

`strata` come from the task. Comments call a stratum a class, which it is in classification.
"""

from collections.abc import Sequence

import numpy as np

TRAIN = 0

_PLACED_ONE_BY_ONE = 3000  # the largest units; the rest are dealt out in one pass


def linked_units(text_ids: np.ndarray, group_ids: np.ndarray | None) -> np.ndarray:
    """A unit for each row, numbered from 0: rows that share a text or a group (-1 for none) are in the same one."""
    if group_ids is not None and (grouped := group_ids >= 0).any():
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        texts = int(text_ids.max()) + 1
        nodes = texts + int(group_ids.max()) + 1
        links = coo_array((np.ones(grouped.sum()), (text_ids[grouped], texts + group_ids[grouped])), (nodes, nodes))
        text_ids = connected_components(links, directed=False)[1][text_ids]
    present = np.bincount(text_ids) > 0
    return (np.cumsum(present) - 1)[text_ids]


def assign_parts(
    strata: np.ndarray, units: np.ndarray, shares: Sequence[float], seed: int, pinned: np.ndarray | None = None
) -> np.ndarray:
    """Each row's part: TRAIN, or 1 + the index of a held-out share.

    A unit is never divided, every class keeps a row in TRAIN, and so do the `pinned` rows.
    """
    random = np.random.default_rng([seed, 0])
    class_sizes, unit_sizes = np.bincount(strata), np.bincount(units)
    targets = _targets(class_sizes, shares, random)
    parts = np.full(len(unit_sizes), -1)
    if pinned is not None:
        parts[units[pinned]] = TRAIN
    placed = np.zeros_like(targets)
    placed[TRAIN] = np.bincount(strata[parts[units] == TRAIN], minlength=len(class_sizes))
    movable = parts < 0

    # Large units go first, while small ones remain to make up for them. The jitter lets the seed matter.
    large = np.flatnonzero((unit_sizes > 1) & movable)
    large = large[np.argsort(-unit_sizes[large] * random.uniform(0.5, 1.5, len(large)))[:_PLACED_ONE_BY_ONE]]
    strata_by_unit, ends = strata[np.argsort(units, kind="stable")], np.cumsum(unit_sizes)
    for unit in large:
        counts = np.bincount(strata_by_unit[ends[unit] - unit_sizes[unit] : ends[unit]], minlength=len(class_sizes))
        parts[unit] = _emptiest_part(counts, placed, targets)
        placed[parts[unit]] += counts

    _deal_out(parts, strata, units, np.maximum(targets - placed, 0), random)
    _return_lost_classes(parts, strata, units)
    for part in range(1, len(targets)):
        if targets[part].any() and not (parts == part).any():
            _lend_a_unit(parts, part, strata, units, movable)
    return parts[units]


def stratified_sample(strata: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The indices, in order, of `size` rows with at least one of each class."""
    random = np.random.default_rng([seed, 1])
    sizes = np.bincount(strata)
    quotas = np.minimum(sizes, 1)
    exact = np.maximum(sizes * size / len(strata) - quotas, 0)
    if (rest := size - quotas.sum()) > 0:
        quotas += _round_keeping_sum(exact * rest / exact.sum(), random)
    order = random.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    ranks = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(order[ranks < np.repeat(quotas, sizes)])


def _round_keeping_sum(exact: np.ndarray, random: np.random.Generator) -> np.ndarray:
    whole = np.floor(exact + 1e-9).astype(np.int64)
    by_remainder = np.lexsort((random.random(len(exact)), whole - exact))
    whole[by_remainder[: max(round(exact.sum()) - whole.sum(), 0)]] += 1
    return whole


def _targets(class_sizes: np.ndarray, shares: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Rows wanted, by part and class. A class has a row in every part, or else all of its rows in TRAIN."""
    divisible = class_sizes > len(shares)
    left, held_out = class_sizes.copy(), []
    for index, share in enumerate(shares):
        parts_after = len(shares) - index  # TRAIN among them
        wanted = np.maximum(_round_keeping_sum(class_sizes * share, random), 1)
        held_out.append(np.where(divisible, np.minimum(wanted, left - parts_after), 0))
        left -= held_out[-1]
    return np.stack([left, *held_out])


def _emptiest_part(counts: np.ndarray, placed: np.ndarray, targets: np.ndarray) -> int:
    """The part where a unit with these class counts adds least to the chi-squared distance from the targets."""
    if (counts[placed[TRAIN] == 0] > 0).any():
        return TRAIN
    return int((counts * (2 * placed + counts) / np.maximum(targets, 1e-6)).sum(axis=1).argmin())


def _deal_out(
    parts: np.ndarray, strata: np.ndarray, units: np.ndarray, wanted: np.ndarray, random: np.random.Generator
) -> None:
    """Shuffle the open units of each class, and cut them in proportion to what the parts still want."""
    by_rarity = np.argsort(np.bincount(strata), kind="stable")
    rarest = np.full(len(parts), len(by_rarity))
    np.minimum.at(rarest, units, np.argsort(by_rarity)[strata])  # a mixed unit counts for its rarest class
    order = random.permutation(np.flatnonzero(parts < 0))
    order = order[np.argsort(rarest[order], kind="stable")]
    unit_sizes = np.bincount(units)
    for members in np.split(order, np.flatnonzero(np.diff(rarest[order])) + 1) if len(order) else ():
        sizes, bounds = unit_sizes[members], np.cumsum(wanted[:, by_rarity[rarest[members[0]]]])
        middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        parts[members] = np.searchsorted(bounds, middles * bounds[-1])


def _return_lost_classes(parts: np.ndarray, strata: np.ndarray, units: np.ndarray) -> None:
    for label in np.setdiff1d(strata, strata[parts[units] == TRAIN]):
        parts[units[np.argmax(strata == label)]] = TRAIN


def _lend_a_unit(parts: np.ndarray, part: int, strata: np.ndarray, units: np.ndarray, movable: np.ndarray) -> None:
    """With few units a part may get none: give it the smallest that TRAIN can spare."""
    in_train = parts[units] == TRAIN
    pairs = np.unique(np.stack([strata[in_train], units[in_train]]), axis=1)
    spare = movable & (parts == TRAIN)
    spare[pairs[1, np.bincount(pairs[0])[pairs[0]] == 1]] = False  # the only unit of some class
    if spare.any():
        parts[np.flatnonzero(spare)[np.bincount(units)[spare].argmin()]] = part
