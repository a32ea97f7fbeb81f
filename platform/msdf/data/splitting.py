"""Assigns rows to train, validation and test. The result depends only on the rows, their order and the seed.

The task gives each row a stratum. Comments call it a class, which it is in classification.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.rows import Rows
from msdf.data.table import CHUNK_ROWS, count, listing
from msdf.errors import UserError
from msdf.tasks.task import Targets, Task

TRAIN = 0

_PLACED_ONE_BY_ONE = 3000  # this many of the largest units; the rest are assigned in one pass


@dataclass(frozen=True)
class SplitIndex:
    """One split's rows as numbers: which text, which target, which group."""

    text_ids: np.ndarray  # equal texts have equal ids, in every split
    loose_ids: np.ndarray  # near-duplicates share an id too, unless data.same_text=exact
    labels: np.ndarray | None
    group_ids: np.ndarray | None  # -1 for a row without a group
    last_lengths: np.ndarray | None  # as in Rows

    def __len__(self) -> int:
        return len(self.text_ids)

    def __getitem__(self, rows: np.ndarray) -> "SplitIndex":
        return replace(self, **{name: array[rows] for name, array in vars(self).items() if array is not None})


@dataclass(frozen=True)
class DataLog:
    """Collects the notes and the counts of dropped rows for the DataReport."""

    notes: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] += int(rows)


def make_splits(
    files: Mapping[str, Rows], targets: Mapping[str, Targets], task: Task, config: DataConfig, seed: int, log: DataLog
) -> tuple[pa.Array, dict[str, SplitIndex]]:
    """The distinct texts of all the files, and each split as an index into them."""
    texts, splits = _usable_rows(files, targets, config, log)
    splits = _drop_overlap(splits, config, log)
    assert splits["train"].labels is not None
    task.check_training_targets(splits["train"].labels)
    _note_repeats(splits["train"], log)
    splits = _add_missing_splits(splits, task, config, seed, log)
    splits["train"] = _limit_rows(splits["train"], task, config.max_rows, seed, log)
    return texts, splits


def _usable_rows(
    files: Mapping[str, Rows], targets: Mapping[str, Targets], config: DataConfig, log: DataLog
) -> tuple[pa.Array, dict[str, SplitIndex]]:
    """The distinct texts, and each file's rows that have a text and a label."""
    texts, text_ids = _number_strings([rows.texts for rows in files.values()])
    no_text, group_ids = _empty_string_id(texts), _group_ids(files)
    loose_ids = _first_near_duplicate(texts) if config.same_text == "loose" else np.arange(len(texts))
    if variants := int((loose_ids != np.arange(len(texts))).sum()):
        log.notes.append(
            f"Found {count(variants, 'near-duplicate')}: a text that differs from another only in case or spacing "
            "counts as that text, so that it does not cross the splits. Set data.same_text=exact to tell them apart."
        )
    splits = {}
    for (role, rows), ids in zip(files.items(), text_ids, strict=True):
        labels = targets[role].values if targets[role].known.any() else None
        splits[role] = SplitIndex(ids, loose_ids[ids], labels, group_ids.get(role), rows.last_lengths)
        if labels is None:
            continue
        # A test row is scored even with an empty text, as it is when the saved model predicts the file.
        empty = (ids == no_text) & (role != "test")
        unlabelled = ~targets[role].known & ~empty
        place = "" if role == "train" else f" in {role}"
        log.drop(f"empty text{place}", empty.sum())
        log.drop(f"no label{place}", unlabelled.sum())
        splits[role] = splits[role][~empty & ~unlabelled]
        if not len(splits[role]):
            raise UserError(f"No row of {rows.name} has both a text and a label. Check data.text.")
    return texts, splits


def _group_ids(files: Mapping[str, Rows]) -> dict[str, np.ndarray]:
    columns = {role: rows.groups for role, rows in files.items() if rows.groups is not None}
    if not columns:
        return {}
    distinct, ids = _number_strings(list(columns.values()))
    return {
        role: np.where(each == _empty_string_id(distinct), -1, each) for role, each in zip(columns, ids, strict=True)
    }


def _number_strings(columns: Sequence[pa.ChunkedArray]) -> tuple[pa.Array, list[np.ndarray]]:
    """The distinct strings of all the columns, and each column as indices into them."""
    encoded = pa.chunked_array([chunk for column in columns for chunk in column.chunks]).dictionary_encode()
    distinct = encoded.chunk(encoded.num_chunks - 1).dictionary
    ids = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return distinct, np.split(ids, np.cumsum([len(column) for column in columns])[:-1])


def _empty_string_id(distinct: pa.Array) -> int:
    """The index of "" among distinct strings, or -1."""
    return int(pc.index(pc.binary_length(distinct), 0).as_py())


def _drop_overlap(splits: Mapping[str, SplitIndex], config: DataConfig, log: DataLog) -> dict[str, SplitIndex]:
    """Drop from each of the user's splits the texts that are also in a later one."""
    kept, roles = dict(splits), list(splits)
    for index, role in enumerate(roles):
        for later in reversed(roles[index + 1 :]):
            shared = np.isin(kept[role].loose_ids, splits[later].loose_ids)
            if shared.all():
                raise UserError(
                    f"Every text of the {role} split is also in the {later} split, so the scores would mean nothing. "
                    f"Give different rows as data.{later}, or leave it out to split data.train."
                )
            if config.drop_overlap:
                log.drop(f"{role} text also in {later}", shared.sum())
                kept[role] = kept[role][~shared]
            elif shared.any():
                log.notes.append(
                    f"Kept {count(shared.sum(), f'{role} row')} whose text is also in {later}: that flatters scores."
                )
            ours, theirs = kept[role].group_ids, splits[later].group_ids
            if ours is not None and theirs is not None and (both := len(np.intersect1d(ours[ours >= 0], theirs))):
                log.notes.append(f"Your {role} and {later} splits share {count(both, 'group')}; they were left so.")
    return kept


def _note_repeats(train: SplitIndex, log: DataLog) -> None:
    """Repeats stay: how often a text occurs, and how people disagree on it, is part of the data."""
    assert train.labels is not None
    times = np.bincount(train.text_ids)
    if repeats := len(train) - int(np.count_nonzero(times)):
        any_label = np.zeros((len(times), *train.labels.shape[1:]), train.labels.dtype)
        any_label[train.text_ids] = train.labels
        differs = (any_label[train.text_ids] != train.labels).reshape(len(train), -1).any(1)
        disputed = len(np.unique(train.text_ids[differs]))
        remark = f"; {count(disputed, 'text')} with more than one label" if disputed else ""
        log.notes.append(f"Kept {count(repeats, 'repeat')} of a text, each in the same split as its first{remark}.")


def _add_missing_splits(
    splits: Mapping[str, SplitIndex], task: Task, config: DataConfig, seed: int, log: DataLog
) -> dict[str, SplitIndex]:
    """Take the splits that the user does not have out of the training rows."""
    every = {"validation": config.validation_share, "test": config.test_share}
    shares = {role: share for role, share in every.items() if role not in splits and share}
    if not shares:
        return dict(splits)
    if sum(shares.values()) >= 1:
        raise UserError("data.validation_share and data.test_share leave no rows to train on. Keep their sum below 1.")
    pool = splits["train"]
    assert pool.labels is not None
    # Overlap that the user chose to keep must not spread to the splits made here.
    elsewhere = [split.loose_ids for role, split in splits.items() if role != "train"]
    pinned = np.isin(pool.loose_ids, np.concatenate(elsewhere)) if elsewhere else None
    strata = task.strata(pool.labels)
    parts = assign_parts(strata, linked_units(pool.loose_ids, pool.group_ids), list(shares.values()), seed, pinned)
    made = {"train": pool[parts == TRAIN]}
    for part, role in enumerate(shares, 1):
        made[role] = pool[parts == part]
        if not len(made[role]):
            units = "groups" if config.group else "different texts"
            raise UserError(
                f"There are too few {units} to make a {role} split of {count(len(pool), 'row')}: "
                f"a class needs at least {len(shares) + 1}. "
                f"Add rows, or give data.{role}{' or set data.test_share=0' * ('test' in shares)}."
            )
        if absent := [task.stratum_name(stratum) for stratum in np.setdiff1d(strata, strata[parts == part])]:
            log.notes.append(
                f"The class {listing(absent)} is too small to split: it is trained on, but has no {role} rows."
            )
        if abs((share := len(made[role]) / len(pool)) - shares[role]) > shares[role] / 2:
            log.notes.append(
                f"The {role} split has {share:.0%} of the rows, not {shares[role]:.0%}: "
                "every class needs a row in it, and the rows of one text or group stay together."
            )
    return {**splits, **made}


def _limit_rows(train: SplitIndex, task: Task, max_rows: int | None, seed: int, log: DataLog) -> SplitIndex:
    if max_rows is None or max_rows >= len(train):
        return train
    assert train.labels is not None
    strata = task.strata(train.labels)
    if max_rows < (classes := np.count_nonzero(np.bincount(strata))):
        raise UserError(f"data.max_rows={max_rows} cannot hold a row of each of the {classes} classes. Raise it.")
    log.drop("beyond max_rows", len(train) - max_rows)
    return train[stratified_sample(strata, max_rows, seed)]


# Near-duplicates: texts that differ only in case, spacing or width

_INVISIBLE = re.compile("[\u00ad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
# A space matters only between two words of a script that uses spaces.
_NO_WORD = r"[\W\u0e00-\u0eff\u3040-\u9fff]"
_IGNORED_SPACE = re.compile(f" (?:(?<={_NO_WORD} )|(?={_NO_WORD}))")
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = bytes(code for code in range(128) if chr(code).isspace())


def _first_near_duplicate(texts: pa.Array) -> np.ndarray:
    """For each of the distinct `texts`, the index of its first near-duplicate, or else its own index."""
    # Arrow has no case folding, and its regular expressions are slow. So a rough hash finds the few worth comparing.
    hashes = np.fromiter(map(_rough_hash, _iterate(texts.cast(pa.large_binary()))), np.int64, len(texts))
    _, families, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(sizes[families] > 1)
    firsts = np.arange(len(texts), dtype=np.int32)
    seen: dict[str, int] = {}
    for index in suspects.tolist():
        plain = _IGNORED_SPACE.sub("", " ".join(_folded(texts[index].as_py()).split()))
        firsts[index] = seen.setdefault(plain, index)
    return firsts


def _folded(text: str) -> str:
    # upper() and removing the dot make the Turkish dotted and dotless i equal.
    return _INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).upper().casefold().replace("i\u0307", "i")


def _rough_hash(text: bytes) -> int:
    if not text.isascii():
        text = "".join(_folded(text.decode()).split()).encode()
    return hash(text.translate(_LOWER, _SPACES))


def _iterate(texts: pa.Array) -> Iterator[bytes]:
    for start in range(0, len(texts), CHUNK_ROWS):
        yield from texts[start : start + CHUNK_ROWS].to_pylist()


# Stratified assignment. A unit is a set of rows that must stay together, because they share a text or a group.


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
