"""Which columns hold the text, the label, the group and the split, judged by their names and first cells."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from msdf.config.schema import DataConfig
from msdf.data.table import ReadOptions, Selection, Table, excerpt, listing
from msdf.errors import UserError, nearest

# fmt: off
TEXT_NAMES = frozenset({
    "text", "texts", "sentence", "review", "content", "message", "body", "comment", "tweet", "document", "utterance",
    "query", "question", "description", "headline", "sms", "feedback", "input", "review_text", "comment_text",
    "文本", "内容", "评论", "正文", "句子",
})
LABEL_NAMES = frozenset({
    "label", "labels", "class", "category", "target", "sentiment", "intent", "topic", "tag", "y", "class_index",
    "标签", "类别", "分类",
})
_SPLIT_COLUMNS = frozenset({
    "split", "splits", "set", "subset", "partition", "fold", "dataset", "data_set", "data_split", "dataset_split",
    "data_type", "split_name", "set_type", "train_test", "train_test_split", "usage", "phase",
})
_BOOKKEEPING = frozenset({
    "id", "idx", "index", "uid", "uuid", "guid", "row", "row_id", "unnamed:_0", "split", "splits", "data_split",
    "fold", "kfold", "k_fold", "fold_id", "cv_fold", "partition", "is_train", "annotator", "annotator_id", "worker_id",
    "timestamp", "created_at", "updated_at",
})
# fmt: on
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_ROLES = {name: role for role, names in SPLIT_NAMES.items() for name in names}
_ROLES |= {"development": "validation", "validate": "validation", "trial": "validation", "holdout": "test"}

_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_FRACTION = re.compile(r"[+-]?([0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?|[0-9]+[eE]-[0-9]+) ?%?")
# A word and then a space, or any letter of a script that has no spaces, such as Thai or Chinese.
_WORDS = re.compile(r"[^\W\d_][^\w\s]*\s|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
NOT_ACCEPTED = ("reject", "ignore")


def select_labelled(table: Table, options: ReadOptions) -> Selection:
    """The columns of a file that must have labels: the train file, or one to evaluate a model on."""
    config = options.config
    _refuse_empty(table)
    if len(table.columns) < 2:
        raise UserError(
            f"{table.name} has one column, and a text and a label need two. {_describe_columns(table)} "
            "If it has more, set data.separator, and put double quotes around texts that hold the separator."
            f"{_a_line(table)}"
        )
    label = table.label_lists
    if label is None and config.label:
        label = require_column(table, config.label, "data.label")
    group = require_column(table, config.group, "data.group") if config.group else None
    time = require_column(table, config.time, "data.time") if config.time else None
    text = _with_pair(table, options, config.text, [label, group, time])
    if label is None and options.label_column and (same := _trained_column(table, options.label_column)) not in text:
        label = same
    split = _split_column(table, config, [*text, label, group])
    if label is None:
        label = _guess_label(table, [*text, group, split, time])
    if label is None:
        raise UserError(f"{table.name} has no column of labels. {_describe_columns(table)} Add one, or set data.label.")
    if label in (*text, group, split):
        other = "data.text" if label in text else "data.group" if label == group else "data.split"
        raise UserError(f"data.label and {other} are both column '{table.columns[label]}'. Change one of them.")
    return Selection(text, label, group, split, time, _answer_column(table, [*text, label]), **options.joining)


def select_like_train(table: Table, options: ReadOptions) -> Selection:
    """The columns of a validation or test file. Its layout may differ from the train file's, and it may lack labels."""
    config, train_text, train_label = options.config, options.text_columns, options.label_column
    _refuse_empty(table)
    fits = config.text and all(find_column(table, setting) is not None for setting in config.text)
    # Prefer the train file's columns, as the saved model will when it predicts this file.
    text = _trained_text_columns(table, train_text) if table.has_header else None
    text = text or _with_pair(table, options, config.text if fits else None, [])
    known = [_trained_column(table, train_label), find_column(table, config.label) if config.label else None]
    label = next((position for position in known if position is not None and position not in text), None)
    group = find_column(table, config.group) if config.group else None
    if label is None:
        # If both files have headers, a column with an unknown name is more likely an id than the label.
        by_name_only = table.has_header and not train_label.isdecimal()
        ids = _id_columns(table)
        if not table.has_header and [*map(str, text)] == [*train_text] and train_label == str(len(table.columns)):
            # This is the train file's layout without its label, so a column of distinct values holds ids.
            ids += [at for at in range(min(text)) if len(set(table.sample[at])) == len(table.sample[at])]
        label = _guess_label(table, [*text, group, *ids], by_name_only)
    answer = None if label is None else _answer_column(table, [*text, label])
    return Selection(text, label, group, answer=answer, **options.joining)


def select_texts(table: Table, options: ReadOptions, keep: Sequence[str] = ()) -> Selection:
    """The columns of a file to predict, and those to `keep` beside its answers."""
    config = options.config
    label = find_column(table, config.label) if config.label and len(table.columns) > 1 else None
    kept = tuple(require_column(table, name, "--keep") for name in keep)
    return Selection(_with_pair(table, options, config.text, [label]), others=kept, **options.joining)


def _with_pair(
    table: Table, options: ReadOptions, given: Sequence[str] | None, taken: Sequence[int | None]
) -> tuple[int, ...]:
    """The text columns, and after them the second text's, if the texts are pairs."""
    if not options.paired:
        return _text_columns(table, given, options.text_columns, taken)
    if options.config.pair and (not options.text_columns or options.labels):  # given for this file
        second: int | None = require_column(table, options.config.pair, "data.pair")
    else:
        second = _trained_column(table, options.text_columns[-1])
    if second is None:
        raise UserError(
            f"{table.name} has no column '{options.text_columns[-1]}' for a pair's second text. "
            f"{_describe_columns(table)} Name its columns as in training or, to predict, set data.text and data.pair."
        )
    if second in (first := _text_columns(table, given, options.text_columns[:-1], [*taken, second])):
        raise UserError(f"data.text and data.pair are both column '{table.columns[second]}'. Change one of them.")
    return (*first, second)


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
    raise UserError(f"{key}: {table.name} has no column '{setting}'. {_describe_columns(table)}{advice}")


def _text_columns(
    table: Table, given: Sequence[str] | None, trained: Sequence[str], taken: Sequence[int | None]
) -> tuple[int, ...]:
    """The given columns; else those that a model was trained on; else the obvious one that is not `taken`."""
    if given:
        return tuple(require_column(table, setting, "data.text") for setting in given)
    if same := _trained_text_columns(table, trained):
        return same
    free = [position for position in range(len(table.columns)) if position not in taken]
    candidates = _text_candidates(table, free)
    if len(candidates) != 1:
        names = (name if name.isidentifier() else str(at) for at, name in enumerate(table.columns) if at in candidates)
        both = f", or to several, as in data.text=[{','.join(names)}]; for a pair, name the second in data.pair"
        problem = "Several columns could be" if candidates else "No column seems to be"
        raise UserError(
            f"{problem} the text of {table.name}: {_with_examples(table, candidates or free)}. "
            f"Set data.text to one{both if candidates else ''}."
        )
    if len(table.columns) > 1 or len(trained) > 1:
        left_out = [table.columns[at] for at in free if at not in candidates and _holds_prose(table.sample[at])]
        _note_choice(table, candidates[0], "text", f", and not {listing(left_out)}" if left_out else "")
    return (candidates[0],)


def _trained_text_columns(table: Table, trained: Sequence[str]) -> tuple[int, ...] | None:
    found = [position for name in trained if (position := _trained_column(table, name)) is not None]
    if not found or len(found) < len(trained):
        return None
    # Without a header, the trained position may hold this file's label instead.
    return tuple(found) if table.has_header or not all(_could_be_label(table, at) for at in found) else None


def _trained_column(table: Table, name: str) -> int | None:
    """The column with a name from the train file. A position matches only a column that has no name here either."""
    return find_column(table, name) if name_key(name) in map(name_key, table.columns) else None


def _text_candidates(table: Table, free: Sequence[int]) -> list[int]:
    if len(free) == 1:
        return list(free)
    worded = [at for at in free if not holds_numbers(table.sample[at]) or name_key(table.columns[at]) == "text"]
    if named := _named(table, worded, "text", TEXT_NAMES):
        return [at for at in named if _holds_prose(table.sample[at])] or named
    worded = [at for at in worded if filled(table.sample[at]) and name_key(table.columns[at]) not in LABEL_NAMES]
    if prose := [at for at in worded if _holds_prose(table.sample[at])]:
        return prose
    varied = [at for at in worded if not holds_categories(table.sample[at])] or worded
    longest = max((_mean_length(table.sample[at]) for at in varied), default=0)
    return [at for at in varied if _mean_length(table.sample[at]) > longest / 2]


def _could_be_label(table: Table, position: int) -> bool:
    cells = table.sample[position]
    if _mean_length(cells) >= max(map(_mean_length, table.sample)):
        return False
    too_few_to_repeat = len(cells) < 20 and not _holds_prose(cells)
    return holds_numbers(cells) or holds_categories(cells) or too_few_to_repeat


def _guess_label(table: Table, taken: Sequence[int | None], by_name_only: bool = False) -> int | None:
    free = [position for position in range(len(table.columns)) if position not in taken]
    candidates = _named(table, free, "label", LABEL_NAMES)
    if not candidates and not by_name_only:
        used = [at for at in free if filled(table.sample[at]) and not is_bookkeeping(table, at)]
        candidates = [position for position in used if holds_categories(table.sample[position])] or used
        lists = [at for at in used if any(cell.startswith('["') for cell in table.sample[at])]
        if len(lists) == 1 < len(candidates) and all("." in table.columns[at] or at in lists for at in candidates):
            candidates = lists  # the others are parts of a nested object, such as slots
    if len(candidates) > 1:
        raise UserError(
            f"Several columns could be the label of {table.name}: {_with_examples(table, candidates)}. "
            "Set data.label to one or, if each is a label's column of 0 and 1, to their list."
        )
    if candidates:
        _note_choice(table, candidates[0], "label")
    return candidates[0] if candidates else None


def is_bookkeeping(table: Table, position: int) -> bool:
    name = table.columns[position]
    return name_key(name) in _BOOKKEEPING or _holds_splits(name, table.sample[position])


def _split_column(table: Table, config: DataConfig, taken: Sequence[int | None]) -> int | None:
    if config.split:
        return None if config.split.lower() == "none" else require_column(table, config.split, "data.split")
    free = {at: name for at, name in enumerate(table.columns) if at not in taken and name_key(name) not in LABEL_NAMES}
    found = [at for at, name in free.items() if _holds_splits(name, table.sample[at])]
    if len(found) > 1:
        raise UserError(
            f"Several columns could give the splits of {table.name}: {listing(free[at] for at in found)}. "
            "Set data.split to one, or to none."
        )
    if not found and "split" in map(name_key, free.values()):
        table.notes.append(f"Ignored column 'split' of {table.name}: it does not say train, validation or test.")
    return found[0] if found else None


def _answer_column(table: Table, taken: Sequence[int]) -> int | None:
    """Prodigy saves the label that it proposed, and beside it the annotator's answer."""
    for position, (name, cells) in enumerate(zip(table.columns, table.sample, strict=True)):
        if name_key(name) == "answer" and position not in taken:
            answers = sum(plain_word(cell) in ("accept", *NOT_ACCEPTED) for cell in cells)
            return position if answers > len(filled(cells)) / 2 else None
    return None


def _id_columns(table: Table) -> list[int]:
    return [
        position
        for position, (name, cells) in enumerate(zip(map(name_key, table.columns), table.sample, strict=True))
        if name == "id" or (name not in LABEL_NAMES and len(set(cells)) == len(cells) >= 20)
    ]


def _named(table: Table, free: Sequence[int], best: str, others: frozenset[str]) -> list[int]:
    keys = {position: name_key(table.columns[position]) for position in free}
    return [at for at in free if keys[at] == best] or [at for at in free if keys[at] in others]


def _note_choice(table: Table, position: int, role: str, remark: str = "") -> None:
    name = table.columns[position]
    which = f"'{name}' of {table.name}" if table.has_header else f"{name} of {table.name} (it has no header)"
    table.notes.append(f"Took column {which} as the {role}{remark}.")


def _describe_columns(table: Table) -> str:
    kind = "Its columns are" if table.has_header else "It has no header, and its columns are"
    return f"{kind} {_with_examples(table, range(len(table.columns)))}."


def _with_examples(table: Table, positions: Sequence[int]) -> str:
    def shown(position: int) -> str:
        name = f"'{table.columns[position]}'" if table.has_header else str(position)
        cells = filled(table.sample[position])
        return f"{name} (such as {excerpt(cells[0], 30)})" if cells else f"{name} (empty)"

    return ", ".join(map(shown, positions[:12])) + (" and more" if len(positions) > 12 else "")


def _a_line(table: Table) -> str:
    """Its end too, where the separator may be."""
    line = next(iter(filled(table.sample[0])), "")
    return f" A line reads {line if len(line) <= 200 else f'{line[:100]} ... {line[-100:]}'!r}."


def _refuse_empty(table: Table) -> None:
    if not any(map(filled, table.sample)):
        raise UserError(f"{table.name} has no data rows. Check that it is the right file, and was saved whole.")


# What a name, or a column's first cells, look like


def name_key(name: str) -> str:
    """The same for 'Review Text ' and 'review_text'."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def plain_word(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().rstrip(".").casefold()


def filled(cells: Sequence[str]) -> list[str]:
    return [stripped for cell in cells if (stripped := cell.strip())]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def holds_numbers(cells: Sequence[str]) -> bool:
    values = filled(cells)
    return bool(values) and sum(map(is_number, values)) >= 0.95 * len(values)


def holds_categories(cells: Sequence[str]) -> bool:
    values = filled(cells)
    return bool(values) and len(set(values)) <= len(values) / 2


def _holds_prose(cells: Sequence[str]) -> bool:
    values = filled(cells)
    wordy = sum(_WORDS.search(value) is not None for value in values)
    return wordy > len(values) / 2 and _mean_length(cells) >= 8 and not holds_categories(values)


def are_scores(labels: Collection[str]) -> bool:
    """Whether distinct labels are numbers on a scale. Whole numbers are classes, and so are 0, 0.5 and 1."""
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    numbers = {*fractions, *filter(is_number, labels)}
    return len(fractions) >= 2 and len(numbers) >= max(3, 0.75 * len(labels))


def split_role(cell: str) -> str | None:
    return _ROLES.get(plain_word(cell))


def _holds_splits(name: str, cells: Sequence[str]) -> bool:
    """A vaguer name needs more evidence from the cells, since 'train' and 'test' can also be classes."""
    key, roles = name_key(name), [split_role(cell) for cell in filled(cells)]
    nearly_all = roles.count(None) < len(roles) / 10
    if key in _SPLIT_COLUMNS:
        return any(roles) if "split" in key else nearly_all
    return nearly_all and "train" in roles and len(set(roles) - {None}) > 1


def _mean_length(cells: Sequence[str]) -> float:
    return sum(map(len, filled(cells))) / max(len(cells), 1)
