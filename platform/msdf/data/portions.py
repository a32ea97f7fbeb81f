"""The usable rows of each split, as numbers: which text, which class, which group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.splitting import TRAIN, assign_parts, linked_units, stratified_sample
from msdf.data.wording import count, listing
from msdf.errors import UserError
from msdf.tasks.task import Task


@dataclass(frozen=True)
class Portion:
    text_ids: np.ndarray  # equal texts have equal ids, in every split
    alike_ids: np.ndarray  # likewise for the texts that count as one, by data.same_text
    labels: np.ndarray | None
    group_ids: np.ndarray | None  # -1 for a row without a group
    last_lengths: np.ndarray | None  # as in Rows

    def __len__(self) -> int:
        return len(self.text_ids)

    def __getitem__(self, rows: np.ndarray) -> "Portion":
        return replace(self, **{name: array[rows] for name, array in vars(self).items() if array is not None})


@dataclass(frozen=True)
class Account:
    """What happened to the rows."""

    notes: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] += int(rows)


def number_strings(columns: Sequence[pa.ChunkedArray]) -> tuple[pa.Array, list[np.ndarray]]:
    """The distinct strings of all the columns, and each column as indices into them."""
    encoded = pa.chunked_array([chunk for column in columns for chunk in column.chunks]).dictionary_encode()
    distinct = encoded.chunk(encoded.num_chunks - 1).dictionary
    ids = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return distinct, np.split(ids, np.cumsum([len(column) for column in columns])[:-1])


def empty_string_id(distinct: pa.Array) -> int:
    """The index of "" among distinct strings, or -1."""
    return int(pc.index(pc.binary_length(distinct), 0).as_py())


def drop_overlap(portions: Mapping[str, Portion], config: DataConfig, account: Account) -> dict[str, Portion]:
    """Take out of each of the user's splits the texts that stand in a later one."""
    kept, roles = dict(portions), list(portions)
    for index, role in enumerate(roles):
        for later in reversed(roles[index + 1 :]):
            shared = np.isin(kept[role].alike_ids, portions[later].alike_ids)
            if shared.all():
                raise UserError(
                    f"Every text of the {role} split is also in the {later} split, so the scores would mean nothing. "
                    f"Give different rows as data.{later}, or leave it out to split data.train."
                )
            if config.drop_overlap:
                account.drop(f"{role} text also in {later}", shared.sum())
                kept[role] = kept[role][~shared]
            elif shared.any():
                account.notes.append(
                    f"Kept {count(shared.sum(), f'{role} row')} whose text is also in {later}: that flatters scores."
                )
            ours, theirs = kept[role].group_ids, portions[later].group_ids
            if ours is not None and theirs is not None and (both := len(np.intersect1d(ours[ours >= 0], theirs))):
                account.notes.append(f"Your {role} and {later} splits share {count(both, 'group')}; they were left so.")
    return kept


def complete_splits(
    portions: Mapping[str, Portion], task: Task, config: DataConfig, seed: int, account: Account
) -> dict[str, Portion]:
    """Take the splits that the user does not have out of the training rows."""
    every = {"validation": config.validation_share, "test": config.test_share}
    shares = {role: share for role, share in every.items() if role not in portions and share}
    if not shares:
        return dict(portions)
    if sum(shares.values()) >= 1:
        raise UserError("data.validation_share and data.test_share leave no rows to train on. Keep their sum below 1.")
    pool = portions["train"]
    assert pool.labels is not None
    # Overlap that the user chose to keep must not spread to the splits made here.
    elsewhere = [portion.alike_ids for role, portion in portions.items() if role != "train"]
    pinned = np.isin(pool.alike_ids, np.concatenate(elsewhere)) if elsewhere else None
    strata = task.strata(pool.labels)
    parts = assign_parts(strata, linked_units(pool.alike_ids, pool.group_ids), list(shares.values()), seed, pinned)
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
            account.notes.append(
                f"The class {listing(absent)} is too small to split: it is trained on, but has no {role} rows."
            )
        if abs((share := len(made[role]) / len(pool)) - shares[role]) > shares[role] / 2:
            account.notes.append(
                f"The {role} split has {share:.0%} of the rows, not {shares[role]:.0%}: "
                "every class needs a row in it, and the rows of one text or group stay together."
            )
    return {**portions, **made}


def limit_rows(train: Portion, task: Task, max_rows: int | None, seed: int, account: Account) -> Portion:
    if max_rows is None or max_rows >= len(train):
        return train
    assert train.labels is not None
    strata = task.strata(train.labels)
    if max_rows < (classes := np.count_nonzero(np.bincount(strata))):
        raise UserError(f"data.max_rows={max_rows} cannot hold a row of each of the {classes} classes. Raise it.")
    account.drop("beyond max_rows", len(train) - max_rows)
    return train[stratified_sample(strata, max_rows, seed)]


def note_repeats(train: Portion, account: Account) -> None:
    """Repeats stay: how often a text occurs, and how people disagree on it, is part of the data."""
    assert train.labels is not None
    times = np.bincount(train.text_ids)
    if repeats := len(train) - int(np.count_nonzero(times)):
        any_label = np.zeros((len(times), *train.labels.shape[1:]), train.labels.dtype)
        any_label[train.text_ids] = train.labels
        differs = (any_label[train.text_ids] != train.labels).reshape(len(train), -1).any(1)
        disputed = len(np.unique(train.text_ids[differs]))
        remark = f"; {count(disputed, 'text')} with more than one label" if disputed else ""
        account.notes.append(f"Kept {count(repeats, 'repeat')} of a text, each in the same split as its first{remark}.")
