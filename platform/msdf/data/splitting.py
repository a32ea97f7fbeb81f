"""Assigns rows to train, validation and test. The result depends only on the rows, their order and the seed.

The task gives each row a stratum. Comments call it a class, which it is in classification.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.duplicates import first_near_duplicate, text_digests
from msdf.data.rows import Rows
from msdf.data.stratified import TRAIN, assign_folds, assign_parts, linked_units, stratified_sample
from msdf.data.table import count, listing
from msdf.data.times import parts_by_time, read_times
from msdf.errors import UserError
from msdf.tasks.task import Targets, Task


@dataclass(frozen=True)
class SplitIndex:
    """One split's rows as numbers: which text, which target, which group."""

    text_ids: np.ndarray  # equal texts have equal ids, in every split
    loose_ids: np.ndarray  # near-duplicates share an id too, unless data.same_text=exact
    labels: np.ndarray | None
    group_ids: np.ndarray | None  # -1 for a row without a group
    places: np.ndarray  # in the train file, from 1; 0 for a row of another file
    times: np.ndarray | None = None  # NaN for a row without one
    folds: np.ndarray | None = None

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


def folds_note(folds: int) -> str:
    return f"Validation is {folds}-fold: each training row is scored by a model that trained on the others."


def make_splits(
    files: Mapping[str, Rows],
    targets: Mapping[str, Targets],
    task: Task,
    config: DataConfig,
    seed: int,
    log: DataLog,
    seen: np.ndarray | None = None,
) -> tuple[pa.Array, dict[str, SplitIndex]]:
    """The distinct texts of all the files, and each split as an index into them. With folds there is no validation.

    `seen` holds the digests of texts that the encoder has learnt from, which may only be trained on.
    """
    texts, splits = _usable_rows(files, targets, config, log)
    is_seen = np.zeros(len(texts), bool) if seen is None else np.isin(text_digests(texts), seen)
    if config.folds and "validation" in splits:
        if config.time and config.test_share and "test" not in splits:
            raise UserError(
                "With data.folds and data.time, your validation rows could be later than the test rows. "
                "Put all rows in one file, with data.split=none, or give data.test."
            )
        log.notes.append("The validation rows have joined the training rows, as data.folds scores them all.")
        splits["train"] = _joined(splits["train"], splits.pop("validation"))
    splits = _drop_overlap(splits, config, log)
    assert splits["train"].labels is not None
    task.check_training_targets(splits["train"].labels)
    _note_repeats(splits["train"], log)
    splits = _drop_seen(_add_missing_splits(splits, task, config, seed, log, is_seen), is_seen, log)
    splits["train"] = _limit_rows(splits["train"], task, config.max_rows, seed, log)
    if config.folds:
        splits["train"] = _with_folds(splits["train"], task, config.folds, seed, log)
    return texts, splits


def _joined(train: SplitIndex, more: SplitIndex) -> SplitIndex:
    train, others = replace(train, times=None), dict(vars(more))
    others["group_ids"] = np.full(len(more), -1) if more.group_ids is None else more.group_ids
    both = {name: np.concatenate([own, others[name]]) for name, own in vars(train).items() if own is not None}
    return replace(train, **both)


def _with_folds(train: SplitIndex, task: Task, wanted: int, seed: int, log: DataLog) -> SplitIndex:
    assert train.labels is not None
    units = linked_units(train.loose_ids, train.group_ids)
    folds = assign_folds(task.strata(train.labels), units, wanted, seed)
    if len(np.unique(folds)) < wanted:
        raise UserError(f"data.folds={wanted} needs more than these {units.max() + 1} different texts or groups.")
    log.notes.append(folds_note(wanted))
    return replace(train, folds=folds)


def _drop_seen(splits: dict[str, SplitIndex], is_seen: np.ndarray, log: DataLog) -> dict[str, SplitIndex]:
    for role, split in splits.items():
        if role != "train" and split.labels is not None and (seen := is_seen[split.text_ids]).any():
            if seen.all():
                raise UserError(f"model.encoder has trained on every {role} row. Give new rows as data.{role}.")
            log.drop(f"{role} text that model.encoder has trained on", seen.sum())
            splits[role] = split[~seen]
    return splits


def _usable_rows(
    files: Mapping[str, Rows], targets: Mapping[str, Targets], config: DataConfig, log: DataLog
) -> tuple[pa.Array, dict[str, SplitIndex]]:
    """The distinct texts, and each file's rows that have a text and a label."""
    texts, text_ids = _number_strings([rows.texts for rows in files.values()])
    no_text, group_ids = _empty_string_id(texts), _group_ids(files)
    loose_ids = first_near_duplicate(texts) if config.same_text == "loose" else np.arange(len(texts))
    if variants := int((loose_ids != np.arange(len(texts))).sum()):
        log.notes.append(
            f"Found {count(variants, 'near-duplicate')}: a text that differs from another only in case or spacing "
            "counts as that text, so that it does not cross the splits. Set data.same_text=exact to tell them apart."
        )
    splits = {}
    for (role, rows), ids in zip(files.items(), text_ids, strict=True):
        labels = targets[role].values if targets[role].known.any() else None
        times = None if rows.times is None else read_times(rows.times, rows.name)
        places = rows.places * (role == "train")
        splits[role] = SplitIndex(ids, loose_ids[ids], labels, group_ids.get(role), places, times)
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
    splits: Mapping[str, SplitIndex], task: Task, config: DataConfig, seed: int, log: DataLog, is_seen: np.ndarray
) -> dict[str, SplitIndex]:
    """Take the splits that the user does not have out of the training rows."""
    every = {"validation": 0 if config.folds else config.validation_share, "test": config.test_share}
    shares = {role: share for role, share in every.items() if role not in splits and share}
    if config.time and not shares:
        log.notes.append("data.time changes nothing, as no split is taken from the training rows.")
    if not shares:
        return dict(splits)
    if sum(shares.values()) >= 1:
        raise UserError("data.validation_share and data.test_share leave no rows to train on. Keep their sum below 1.")
    pool = splits["train"]
    assert pool.labels is not None
    if pool.times is not None:
        return {**splits, **_split_by_time(pool, task, shares, config, log)}
    # Overlap that the user chose to keep must not spread to the splits made here.
    elsewhere = [split.loose_ids for role, split in splits.items() if role != "train"]
    pinned = is_seen[pool.text_ids] | np.isin(pool.loose_ids, np.concatenate([[], *elsewhere]))
    if seen := is_seen[pool.text_ids].sum():
        if seen == len(pool):
            raise UserError("model.encoder has trained on every row, so none is left to judge it by. Add new rows.")
        log.notes.append(f"Kept {count(seen, 'row')} that model.encoder has trained on out of validation and test.")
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


def _split_by_time(
    pool: SplitIndex, task: Task, shares: Mapping[str, float], config: DataConfig, log: DataLog
) -> dict[str, SplitIndex]:
    """The latest rows are the test split, and those before them validation."""
    assert pool.times is not None
    log.drop("no time", np.isnan(pool.times).sum())
    dated = ~np.isnan(pool.times)
    parts, pool = parts_by_time(pool.times[dated], list(shares.values())), pool[dated]
    # Of a text or a group that spans a cut, only the latest part stays: moving rows would undo the order.
    units = linked_units(pool.loose_ids, pool.group_ids)
    np.maximum.at(latest := np.zeros_like(parts), units, parts)
    log.drop("text or group also in a later split", (parts < latest[units]).sum())
    made = {role: pool[(parts == part) & (latest[units] == part)] for part, role in enumerate(["train", *shares])}
    if empty := [role for role, split in made.items() if not len(split)]:
        raise UserError(
            f"data.time leaves no {empty[0]} rows: column '{config.time}' has too few different times, "
            "or all texts or groups occur again later."
        )
    assert made["train"].labels is not None
    task.check_training_targets(made["train"].labels)
    sizes = " and ".join(f"{count(len(made[role]), 'row')} for {role}" for role in shares)
    log.notes.append(f"Held out the latest rows by column '{config.time}': {sizes}.")
    return made


def _limit_rows(train: SplitIndex, task: Task, max_rows: int | None, seed: int, log: DataLog) -> SplitIndex:
    if max_rows is None or max_rows >= len(train):
        return train
    assert train.labels is not None
    strata = task.strata(train.labels)
    if max_rows < (classes := np.count_nonzero(np.bincount(strata))):
        raise UserError(f"data.max_rows={max_rows} cannot hold a row of each of the {classes} classes. Raise it.")
    log.drop("beyond max_rows", len(train) - max_rows)
    return train[stratified_sample(strata, max_rows, seed)]
