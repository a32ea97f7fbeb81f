"""Stratified parts, folds and samples of rows. A unit is rows that stay together, as they share a text or a group.

The task gives each row a stratum. Comments call it a class, which it is in classification.
"""

from collections.abc import Sequence

import numpy as np

TRAIN = 0

_PLACED_ONE_BY_ONE = 3000  # this many of the largest units; the rest are assigned in one pass


def linked_units(text_ids: np.ndarray, group_ids: np.ndarray | None) -> np.ndarray:
    """Each row's unit, numbered from 0. A group id of -1 means no group."""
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

    A unit is never divided. Every class keeps a row in TRAIN, and all `pinned` rows stay there.
    """
    random = np.random.default_rng([seed, 0])
    class_sizes, unit_sizes = np.bincount(strata), np.bincount(units)
    quotas = _quotas(class_sizes, shares, random)
    parts = np.full(len(unit_sizes), -1)
    if pinned is not None:
        parts[units[pinned]] = TRAIN
    placed = np.zeros_like(quotas)
    placed[TRAIN] = np.bincount(strata[parts[units] == TRAIN], minlength=len(class_sizes))
    movable = parts < 0

    # Place large units first, so that small ones can even out the shares. The jitter makes the seed matter.
    large = np.flatnonzero((unit_sizes > 1) & movable)
    large = large[np.argsort(-unit_sizes[large] * random.uniform(0.5, 1.5, len(large)))[:_PLACED_ONE_BY_ONE]]
    strata_by_unit, ends = strata[np.argsort(units, kind="stable")], np.cumsum(unit_sizes)
    for unit in large:
        counts = np.bincount(strata_by_unit[ends[unit] - unit_sizes[unit] : ends[unit]], minlength=len(class_sizes))
        parts[unit] = _emptiest_part(counts, placed, quotas)
        placed[parts[unit]] += counts

    _assign_rest(parts, strata, units, np.maximum(quotas - placed, 0), random)
    _keep_classes_in_train(parts, strata, units)
    for part in range(1, len(quotas)):
        if quotas[part].any() and not (parts == part).any():
            _fill_empty_part(parts, part, strata, units, movable)
    return parts[units]


def assign_folds(strata: np.ndarray, units: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. A unit is never divided, and with enough units no fold is empty."""
    random, sizes = np.random.default_rng([seed, 2]), np.bincount(units)
    order = random.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    fold_of, held = np.empty(len(sizes), np.int64), np.zeros((folds, strata.max() + 1))
    by_unit, ends = strata[np.argsort(units, kind="stable")], np.cumsum(sizes)
    large = min(int((sizes > 1).sum()), _PLACED_ONE_BY_ONE)
    for unit in order[:large]:  # each where its classes are scarcest, and then where rows are
        counts = np.bincount(by_unit[ends[unit] - sizes[unit] : ends[unit]], minlength=held.shape[1])
        fold_of[unit] = np.lexsort((held.sum(1), held @ counts))[0]
        held[fold_of[unit]] += counts
    rest = order[large:]
    classes = by_unit[ends[rest] - 1]
    for stratum in np.unique(classes):  # the others level each class out
        members = rest[classes == stratum]
        levels = held[:, stratum] + np.arange(len(members))[:, None] + held.sum(1) / (len(strata) + 1)
        fold_of[members] = np.argsort(levels, axis=None, kind="stable")[: len(members)] % folds
        held[:, stratum] += np.bincount(fold_of[members], sizes[members], folds)
    return fold_of[units]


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


def _quotas(class_sizes: np.ndarray, shares: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Rows wanted, by part and class. A class has a row in every part, or else all of its rows in TRAIN."""
    divisible = class_sizes > len(shares)
    left, held_out = class_sizes.copy(), []
    for index, share in enumerate(shares):
        parts_after = len(shares) - index  # TRAIN among them
        wanted = np.maximum(_round_keeping_sum(class_sizes * share, random), 1)
        held_out.append(np.where(divisible, np.minimum(wanted, left - parts_after), 0))
        left -= held_out[-1]
    return np.stack([left, *held_out])


def _emptiest_part(counts: np.ndarray, placed: np.ndarray, quotas: np.ndarray) -> int:
    """The part where a unit with these class counts adds least to the chi-squared distance from the quotas."""
    if (counts[placed[TRAIN] == 0] > 0).any():
        return TRAIN
    return int((counts * (2 * placed + counts) / np.maximum(quotas, 1e-6)).sum(axis=1).argmin())


def _assign_rest(
    parts: np.ndarray, strata: np.ndarray, units: np.ndarray, wanted: np.ndarray, random: np.random.Generator
) -> None:
    """Shuffle the unassigned units of each class, and cut them in proportion to what the parts still want."""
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


def _keep_classes_in_train(parts: np.ndarray, strata: np.ndarray, units: np.ndarray) -> None:
    for label in np.setdiff1d(strata, strata[parts[units] == TRAIN]):
        parts[units[np.argmax(strata == label)]] = TRAIN


def _fill_empty_part(parts: np.ndarray, part: int, strata: np.ndarray, units: np.ndarray, movable: np.ndarray) -> None:
    """With few units a part may get none: give it the smallest that TRAIN can spare."""
    in_train = parts[units] == TRAIN
    pairs = np.unique(np.stack([strata[in_train], units[in_train]]), axis=1)
    spare = movable & (parts == TRAIN)
    spare[pairs[1, np.bincount(pairs[0])[pairs[0]] == 1]] = False  # the only unit of some class
    if spare.any():
        parts[np.flatnonzero(spare)[np.bincount(units)[spare].argmin()]] = part
