"""A train file that says, in a column, which split each row belongs to."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.column_kinds import LABEL_NAMES, SPLIT_NAMES, holds_splits, name_key, split_role
from msdf.data.columns import require_column
from msdf.data.portions import Account
from msdf.data.rows import Rows
from msdf.data.table import Table
from msdf.data.wording import listing
from msdf.errors import UserError


def find_split_column(table: Table, config: DataConfig, taken: Sequence[int | None]) -> int | None:
    if config.split:
        return None if config.split.lower() == "none" else require_column(table, config.split, "data.split")
    free = {at: name for at, name in enumerate(table.columns) if at not in taken and name_key(name) not in LABEL_NAMES}
    found = [at for at, name in free.items() if holds_splits(name, table.sample[at])]
    if len(found) > 1:
        raise UserError(
            f"Several columns could give the splits of {table.name}: {listing(free[at] for at in found)}. "
            "Set data.split to one, or to none."
        )
    if not found and "split" in map(name_key, free.values()):
        table.notes.append(f"Ignored column 'split' of {table.name}: it does not say train, validation or test.")
    return found[0] if found else None


def divide(rows: Rows, config: DataConfig, wanted: Collection[str], account: Account) -> dict[str, Rows]:
    """The rows of each split that is `wanted`. The others' are dropped: they were not meant for training."""
    if rows.splits is None:
        return {"train": rows}
    marks = pc.unique(rows.splits)
    roles = {mark: split_role(mark) for mark in marks.to_pylist()}
    if len(set(roles.values())) == 1 and not config.split:  # a file that is one split
        return {"train": rows}
    column = f"column '{rows.split_column}' of {rows.name}"
    if "train" not in roles.values():
        raise UserError(
            f"No row is marked train in {column}, which holds {listing(roles)}. "
            "Mark the rows train, validation or test, or set data.split=none."
        )
    account.notes.append(f"Took the splits from {column}; set data.split=none to ignore it.")
    if unknown := [mark for mark, role in roles.items() if role is None]:
        account.notes.append(f"Dropped the rows with {listing(unknown)} in {column}: that names no split.")
    which = pc.index_in(rows.splits, marks).to_numpy()
    parts = {}
    for role in (*SPLIT_NAMES, None):
        kept = np.array([each == role for each in roles.values()])[which]
        if role not in wanted:
            account.drop(f"marked {role}" if role else "no split", kept.sum())
        elif role and kept.any():
            parts[role] = rows.part(kept, f"{rows.name} ({role})")
    return parts
