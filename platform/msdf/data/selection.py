"""The columns to read from each kind of file."""

from collections.abc import Sequence

from msdf.config.schema import DataConfig
from msdf.data.column_kinds import LABEL_NAMES, filled, name_key, plain_word
from msdf.data.columns import (
    describe_columns,
    find_column,
    obvious_label,
    require_column,
    text_columns,
    trained_column,
    trained_text_columns,
)
from msdf.data.rows import NOT_ACCEPTED
from msdf.data.split_column import find_split_column
from msdf.data.table import Selection, Table
from msdf.errors import UserError


def select_labelled(
    table: Table, config: DataConfig, trained_text: Sequence[str] = (), trained_label: str | None = None
) -> Selection:
    """For a file that must have labels: the train file, or one to evaluate a model on."""
    _refuse_empty(table)
    if len(table.columns) < 2:
        raise UserError(
            f"{table.name} has one column, and a text and a label need two. {describe_columns(table)} "
            "If it has more, set data.separator, and put double quotes around texts that hold the separator."
        )
    label = require_column(table, config.label, "data.label") if config.label else None
    group = require_column(table, config.group, "data.group") if config.group else None
    text = text_columns(table, config.text, trained_text, [label, group])
    if label is None and trained_label and (same := trained_column(table, trained_label)) not in text:
        label = same
    split = find_split_column(table, config, [*text, label, group])
    if label is None:
        label = obvious_label(table, [*text, group, split])
    if label is None:
        raise UserError(f"{table.name} has no column of labels. {describe_columns(table)} Add one, or set data.label.")
    if label in (*text, group, split):
        other = "data.text" if label in text else "data.group" if label == group else "data.split"
        raise UserError(f"data.label and {other} are both column '{table.columns[label]}'. Change one of them.")
    return Selection(text, label, group, split, _verdict_column(table, [*text, label]))


def select_like_train(table: Table, config: DataConfig, train_text: Sequence[str], train_label: str) -> Selection:
    """For a validation or test file, which may be laid out otherwise than the train file and may have no labels."""
    _refuse_empty(table)
    fits = config.text and all(find_column(table, setting) is not None for setting in config.text)
    # The train file's own columns come first, as they will when the model predicts this file.
    text = trained_text_columns(table, train_text) if table.has_header else None
    text = text or text_columns(table, config.text if fits else None, train_text, [])
    known = [trained_column(table, train_label), find_column(table, config.label) if config.label else None]
    label = next((position for position in known if position is not None and position not in text), None)
    group = find_column(table, config.group) if config.group else None
    if label is None:
        # Where both files name their columns, one with an unknown name is more likely an id than the label.
        by_name_only = table.has_header and not train_label.isdecimal()
        ids = _id_columns(table)
        if not table.has_header and [*map(str, text)] == [*train_text] and train_label == str(len(table.columns)):
            # Laid out like the train file and cut short before its label: however few the rows, ids are no labels.
            ids += [at for at in range(min(text)) if len(set(table.sample[at])) == len(table.sample[at])]
        label = obvious_label(table, [*text, group, *ids], by_name_only)
    return Selection(text, label, group, verdict=None if label is None else _verdict_column(table, [*text, label]))


def select_texts(table: Table, config: DataConfig, trained_text: Sequence[str]) -> Selection:
    label = find_column(table, config.label) if config.label and len(table.columns) > 1 else None
    return Selection(text_columns(table, config.text, trained_text, [label]))


def _verdict_column(table: Table, taken: Sequence[int]) -> int | None:
    """Prodigy saves the label that it proposed, and beside it the annotator's answer."""
    for position, (name, cells) in enumerate(zip(table.columns, table.sample, strict=True)):
        if name_key(name) == "answer" and position not in taken:
            verdicts = sum(plain_word(cell) in ("accept", *NOT_ACCEPTED) for cell in cells)
            return position if verdicts > len(filled(cells)) / 2 else None
    return None


def _id_columns(table: Table) -> list[int]:
    return [
        position
        for position, (name, cells) in enumerate(zip(map(name_key, table.columns), table.sample, strict=True))
        if name == "id" or (name not in LABEL_NAMES and len(set(cells)) == len(cells) >= 20)
    ]


def _refuse_empty(table: Table) -> None:
    if not any(map(filled, table.sample)):
        raise UserError(f"{table.name} has no data rows. Check that it is the right file, and was saved whole.")
