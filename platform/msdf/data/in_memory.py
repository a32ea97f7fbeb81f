"""DataFrames, Datasets and Arrow tables that come from Python."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from msdf.data.cells import cell_text, string_array
from msdf.data.readers.arrow_tables import with_class_names
from msdf.errors import UserError
from msdf.files import replacing


def to_arrow(table: Any) -> pa.Table:
    if isinstance(table, pa.Table):
        return table
    if _is_a(table, "pandas", "DataFrame"):
        if named := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.assign(**{str(name): table.index.get_level_values(name) for name in named})
        return pa.table([_column(cells) for _, cells in table.items()], names=[str(name) for name in table.columns])
    if _is_a(table, "datasets", "Dataset"):
        names = {key: kind.names for key, kind in table.features.items() if _is_a(kind, "datasets", "ClassLabel")}
        # Slicing applies any shuffle, filter or selection, which `table.data` would not.
        return with_class_names(table.with_format("arrow")[:], names)
    raise UserError(
        f"Cannot read a {type(table).__name__} as data. "
        "Give a path, a pandas DataFrame, a datasets.Dataset or a pyarrow Table."
    )


def save_table(table: object, path: Path) -> None:
    """Write Parquet at `path`, whatever its suffix. A DatasetDict becomes a folder with a file for each split."""
    import pyarrow.parquet as pq

    if isinstance(table, Mapping):
        for split, rows in table.items():
            save_table(rows, path / f"{split}.split.parquet")
        return
    with replacing(path) as scratch:
        pq.write_table(to_arrow(table), scratch)


def _is_a(value: object, module: str, name: str) -> bool:
    """isinstance without the import: whoever holds such a value has imported its library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _column(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, UnicodeEncodeError, OverflowError):  # values of mixed types
        texts = ["" if missing else cell_text(value) for value, missing in zip(cells, cells.isna(), strict=True)]
        return string_array(texts, "The DataFrame")
