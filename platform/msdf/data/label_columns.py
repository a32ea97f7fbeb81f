"""A 0/1 column for each label, seen as one column of lists. That column's name is the list of theirs, in JSON."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import pyarrow as pa

from msdf.config.schema import DataConfig
from msdf.data.columns import LABEL_NAMES, filled, find_column, is_bookkeeping, name_key, plain_word, require_column
from msdf.data.table import Chunk, ReadOptions, Selection, Table, excerpt, names_in, string_array
from msdf.errors import UserError

_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)


def with_label_lists(table: Table, options: ReadOptions) -> Table:
    """The table as it is, unless its labels lie in several columns."""
    if name := options.config.label or options.label_column:
        names = names_in(name)
        lacks_them = options.label_column and not set(map(name_key, names)) & set(map(name_key, table.columns))
        if len(names) < 2 or lacks_them:
            return table
        places = [require_column(table, each, "data.label") for each in names]
    elif len(places := _flag_columns(table, options.config)) > 1:
        name = json.dumps([table.columns[at] for at in places], ensure_ascii=False)
    else:
        return table
    labels, joined = [table.columns[at] for at in places], len(table.columns)

    def lists(columns: list[list[str]]) -> list[str]:
        for label, cells in zip(labels, columns, strict=True):
            if odd := [cell for cell in set(cells) if plain_word(cell) not in _FLAGS]:
                raise UserError(
                    f"Column '{label}' of {table.name} is one label's, so it needs 0 or 1, not {excerpt(odd[0])}."
                )
        flags = zip(*([_FLAGS[plain_word(cell)] for cell in cells] for cells in columns), strict=True)
        found = (json.dumps(list(compress(labels, row)), ensure_ascii=False) for row in flags)
        # Blank throughout, it is a file without labels.
        return [cell if filled(row) else "" for cell, row in zip(found, zip(*columns, strict=True), strict=True)]

    def chunks(selection: Selection) -> Iterator[Chunk]:
        others = tuple({*selection.positions, *places} - {joined})
        for chunk in table.chunks(Selection(selection.text, others=others)):
            cells: pa.Array = string_array(lists([chunk[at].to_pylist() for at in places]), table.name)
            yield chunk | {joined: cells}

    # The columns keep their places, as other settings may give positions. Emptied samples are never guessed.
    sample = [[""] * len(cells) if at in places else cells for at, cells in enumerate(table.sample)]
    sample.append(lists([table.sample[at] for at in places]))
    return replace(table, columns=[*table.columns, name], sample=sample, chunks=chunks, label_lists=joined)


def _flag_columns(table: Table, config: DataConfig) -> list[int]:
    """Those that could each be a label, if the table has no other and some row has two."""
    if not table.has_header or LABEL_NAMES & set(map(name_key, table.columns)):
        return []
    free = [at for at, cells in enumerate(table.sample) if filled(cells) and not is_bookkeeping(table, at)]
    taken = {
        find_column(table, name) for name in (*(config.text or ()), config.pair, config.group, config.time) if name
    }
    flags = [at for at in free if at not in taken and set(map(plain_word, set(table.sample[at]))) <= _FLAGS.keys()]
    if len({*free} - taken - {*flags}) != (0 if config.text else 1):
        return []
    rows = zip(*(table.sample[at] for at in flags), strict=True)
    return flags if any(sum(_FLAGS[plain_word(cell)] for cell in row) > 1 for row in rows) else []
