"""The label column as numbers."""

import math
import re
from collections.abc import Collection

import numpy as np

from msdf.data.columns import are_scores
from msdf.data.labels import NOT_A_NUMBER, sort_labels
from msdf.data.rows import Rows
from msdf.data.table import excerpt, listing
from msdf.errors import UserError
from msdf.tasks.task import Targets

_FEWEST_SCORES, _MANY_SCORES = 6, 100
_LEADING_ZERO = re.compile(r"0[0-9]")


def _number(cell: str, commas_are_decimal: bool) -> float | None:
    """NaN for a mark of a missing value, and None for what is no number."""
    if cell.casefold() in NOT_A_NUMBER:
        return math.nan
    try:
        value = float(cell.removesuffix("%").replace("−", "-").replace(",", "." if commas_are_decimal else ","))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


def _numbers(cells: Collection[str]) -> list[float | None]:
    # In 1,250 the comma may part thousands, so some cell must show that it does not.
    commas_are_decimal = any(len(cell.removesuffix("%").partition(",")[2]) not in (0, 3) for cell in cells)
    commas_are_decimal &= not any("." in cell for cell in cells)
    return [_number(cell, commas_are_decimal) for cell in cells]


def evidence_of_scores(cells: Collection[str]) -> str | None:
    """None for what could as well be codes (a few values; 038.9; 1.1 beside 1.10) or sets of labels (1,2 beside 1)."""
    present = {cell for cell in cells if cell.casefold() not in NOT_A_NUMBER}
    if len(present) < _FEWEST_SCORES or not are_scores(present) or any(map(_LEADING_ZERO.match, present)):
        return None
    joined = [parts for cell in present if len(parts := cell.split(",")) > 1]
    if joined and all(parts == sorted(set(parts)) and set(parts) & present for parts in joined):
        return None
    if None in (numbers := _numbers(present)) or (len(set(numbers)) < len(present) < _MANY_SCORES):
        return None
    return f"decimal scores, such as {listing(sort_labels(present)[:3])}"


def read_numbers(rows: Rows, notes: list[str]) -> Targets:
    if None in (numbers := _numbers(rows.values)):
        code = numbers.index(None)
        raise UserError(
            f"{rows.name}, data row {np.argmax(rows.codes == code) + 1:,}, has {excerpt(rows.values[code])} in column "
            f"'{rows.label_column}', and regression needs a plain number, such as 1250.5. Correct it or leave it empty."
        )
    values = np.array([*numbers, math.nan], np.float64)[rows.codes]  # the last is for an empty cell
    if len(values) > _FEWEST_SCORES and values[-1] and math.isclose(values[-1], np.nansum(values[:-1]), rel_tol=1e-4):
        notes.append(f"The last row of {rows.name} has the sum of the scores above it, so it was taken for a total.")
        values[-1] = math.nan
    return Targets(values, ~np.isnan(values))
