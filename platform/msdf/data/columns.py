"""Which columns hold the text, the label and the group."""

from collections.abc import Sequence

from msdf.data.column_kinds import (
    LABEL_NAMES,
    TEXT_NAMES,
    filled,
    holds_categories,
    holds_numbers,
    holds_prose,
    is_bookkeeping,
    mean_length,
    name_key,
)
from msdf.data.table import Table
from msdf.data.wording import excerpt, listing
from msdf.errors import UserError, nearest


def find_column(table: Table, setting: str) -> int | None:
    """The column of that name, or else at that 0-based position."""
    for key in (str, name_key):
        matches = [position for position, name in enumerate(table.columns) if key(name) == key(setting)]
        if len(matches) > 1:
            raise UserError(f"{table.name} has {len(matches)} columns named '{setting}'. Give a position: {matches}.")
        if matches:
            return matches[0]
    return int(setting) if setting.isdecimal() and int(setting) < len(table.columns) else None


def require_column(table: Table, setting: str, key: str) -> int:
    if (position := find_column(table, setting)) is not None:
        return position
    advice = nearest(setting, table.columns) if table.has_header else " Give a position, or set data.header=true."
    raise UserError(f"{key}: {table.name} has no column '{setting}'. {describe_columns(table)}{advice}")


def text_columns(
    table: Table, given: Sequence[str] | None, trained: Sequence[str], taken: Sequence[int | None]
) -> tuple[int, ...]:
    """The given columns; else those that a model was trained on; else the obvious one that is not `taken`."""
    if given:
        return tuple(require_column(table, setting, "data.text") for setting in given)
    if same := trained_text_columns(table, trained):
        return same
    free = [position for position in range(len(table.columns)) if position not in taken]
    candidates = _text_candidates(table, free)
    if len(candidates) != 1:
        both = f", or to several, as in data.text=[{','.join(table.columns[at] for at in candidates)}]"
        problem = "Several columns could be" if candidates else "No column seems to be"
        raise UserError(
            f"{problem} the text of {table.name}: {_with_examples(table, candidates or free)}. "
            f"Set data.text to one{both if candidates else ''}."
        )
    if len(table.columns) > 1 or len(trained) > 1:
        left_out = [table.columns[at] for at in free if at not in candidates and holds_prose(table.sample[at])]
        _note_choice(table, candidates[0], "text", f", and not {listing(left_out)}" if left_out else "")
    return (candidates[0],)


def trained_text_columns(table: Table, trained: Sequence[str]) -> tuple[int, ...] | None:
    found = [position for name in trained if (position := trained_column(table, name)) is not None]
    if not found or len(found) < len(trained):
        return None
    # A position says little in another file: the label may stand there.
    return tuple(found) if table.has_header or not all(_could_be_label(table, at) for at in found) else None


def trained_column(table: Table, name: str) -> int | None:
    """A column known from another file. Its position counts only where that is all the name it has here too."""
    return find_column(table, name) if name_key(name) in map(name_key, table.columns) else None


def obvious_label(table: Table, taken: Sequence[int | None], by_name_only: bool = False) -> int | None:
    free = [position for position in range(len(table.columns)) if position not in taken]
    candidates = _named(table, free, "label", LABEL_NAMES)
    if not candidates and not by_name_only:
        used = [
            at for at in free if filled(table.sample[at]) and not is_bookkeeping(table.columns[at], table.sample[at])
        ]
        candidates = [position for position in used if holds_categories(table.sample[position])] or used
    if len(candidates) > 1:
        raise UserError(
            f"Several columns could be the label of {table.name}: {_with_examples(table, candidates)}. "
            "Set data.label to one. (Each text has one label: a column for each class is not supported.)"
        )
    if candidates:
        _note_choice(table, candidates[0], "label")
    return candidates[0] if candidates else None


def describe_columns(table: Table) -> str:
    kind = "Its columns are" if table.has_header else "It has no header, and its columns are"
    return f"{kind} {_with_examples(table, range(len(table.columns)))}."


def _text_candidates(table: Table, free: Sequence[int]) -> list[int]:
    if len(free) == 1:
        return list(free)
    worded = [at for at in free if not holds_numbers(table.sample[at]) or name_key(table.columns[at]) == "text"]
    if named := _named(table, worded, "text", TEXT_NAMES):
        return [at for at in named if holds_prose(table.sample[at])] or named
    worded = [at for at in worded if filled(table.sample[at]) and name_key(table.columns[at]) not in LABEL_NAMES]
    if prose := [at for at in worded if holds_prose(table.sample[at])]:
        return prose
    varied = [at for at in worded if not holds_categories(table.sample[at])] or worded
    longest = max((mean_length(table.sample[at]) for at in varied), default=0)
    return [at for at in varied if mean_length(table.sample[at]) > longest / 2]


def _could_be_label(table: Table, position: int) -> bool:
    cells = table.sample[position]
    if mean_length(cells) >= max(map(mean_length, table.sample)):
        return False
    too_few_to_repeat = len(cells) < 20 and not holds_prose(cells)
    return holds_numbers(cells) or holds_categories(cells) or too_few_to_repeat


def _named(table: Table, free: Sequence[int], best: str, others: frozenset[str]) -> list[int]:
    keys = {position: name_key(table.columns[position]) for position in free}
    return [at for at in free if keys[at] == best] or [at for at in free if keys[at] in others]


def _note_choice(table: Table, position: int, role: str, remark: str = "") -> None:
    name = table.columns[position]
    which = f"'{name}' of {table.name}" if table.has_header else f"{name} of {table.name} (it has no header)"
    table.notes.append(f"Took column {which} as the {role}{remark}.")


def _with_examples(table: Table, positions: Sequence[int]) -> str:
    def shown(position: int) -> str:
        name = f"'{table.columns[position]}'" if table.has_header else str(position)
        cells = filled(table.sample[position])
        return f"{name} (such as {excerpt(cells[0], 30)})" if cells else f"{name} (empty)"

    return ", ".join(map(shown, positions[:12])) + (" and more" if len(positions) > 12 else "")
