"""`data.time`: reading its column, and cutting rows into earlier and later parts."""

import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.data.table import excerpt
from msdf.errors import UserError


def read_times(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Numbers that sort as the times do, with NaN for an empty cell."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    distinct = pc.unique(column.filter(pc.not_equal(column, "")))
    cells = pd.Series(distinct.to_pylist(), dtype=object)
    if not len(cells):
        raise UserError(f"data.time: the column is empty in {name}.")
    with warnings.catch_warnings(action="ignore"):  # that a format has the day first
        guesses = {guess_datetime_format(cells[0], dayfirst=first) for first in (False, True)} - {None}
    readings = [pd.to_numeric(cells, errors="coerce")]
    readings += [pd.to_datetime(cells, "coerce", utc=True, format=form) for form in ("ISO8601", *guesses)]
    orders = [each.rank(method="dense").to_numpy() for each in readings if each.notna().all()]
    if not orders:
        odd = cells[max(readings, key=lambda each: each.count()).isna().idxmax()]
        raise UserError(f"data.time: cannot read {excerpt(odd)} in {name}. Give numbers, or dates such as 2026-01-31.")
    if readings[0].isna().any() and readings[1].isna().any() and not np.array_equal(orders[0], orders[-1]):
        raise UserError(
            f"data.time: {excerpt(cells[0])} in {name} could have the day or the month first. Write 2026-01-31."
        )
    return np.append(orders[0], np.nan)[pc.index_in(column, distinct).fill_null(-1).to_numpy()]


def parts_by_time(times: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """0 for the earliest rows, then 1 + the index of a share. Rows of one time stay together."""
    _, which, counts = np.unique(times, return_inverse=True, return_counts=True)
    from_here_on, parts, end = counts[::-1].cumsum()[::-1] / len(times), np.zeros(len(counts), np.int64), len(counts)
    for index in reversed(range(len(shares))):
        if end > index + 1:  # each earlier part needs a time of its own
            end = index + 1 + int(np.abs(from_here_on[index + 1 : end] - sum(shares[index:])).argmin())
            parts[end:] += 1
    return parts[which]
