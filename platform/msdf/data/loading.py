"""The user's files, to a checked Corpus."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from msdf.config.schema import DataConfig
from msdf.data.column_kinds import SPLIT_NAMES
from msdf.data.corpus import Corpus, DataReport, Split
from msdf.data.in_memory import save_table
from msdf.data.labels import sort_labels
from msdf.data.portions import (
    Account,
    Portion,
    complete_splits,
    drop_overlap,
    empty_string_id,
    limit_rows,
    note_repeats,
    number_strings,
)
from msdf.data.readers.habits import NO_HABITS, Habits
from msdf.data.rows import Rows, read_rows
from msdf.data.same_texts import first_alike
from msdf.data.selection import select_labelled, select_like_train
from msdf.data.sources import find_source, find_sources
from msdf.data.split_column import divide
from msdf.data.table import SAMPLE_ROWS
from msdf.data.wording import count
from msdf.errors import UserError
from msdf.tasks.task import Targets, Task, task_class

__all__ = ["load_corpus", "load_labelled", "save_table"]


def load_corpus(config: DataConfig, seed: int, tables: Mapping[str, object] = {}) -> Corpus:
    """Read, check and split the data. `tables` holds in-memory data by split, and wins over the paths."""
    account = Account()
    files = _read_files(config, tables, account)
    read = len(files["train"].codes) + files["train"].rejected
    wanted = {"train", *({"validation", "test"} if config.test_share else {"validation"}) - set(files)}
    own = divide(files["train"], config, wanted, account)
    files = {role: rows for role in SPLIT_NAMES if (rows := (files | own).get(role))}
    task, targets = task_class(config.task).read(files, config, account.notes)
    texts, portions = _usable_rows(files, targets, config, account)
    portions = drop_overlap(portions, config, account)
    assert portions["train"].labels is not None
    task.check_training_targets(portions["train"].labels)
    note_repeats(portions["train"], account)
    portions = complete_splits(portions, task, config, seed, account)
    portions["train"] = limit_rows(portions["train"], task, config.max_rows, seed, account)

    sizes = {role: len(portions.get(role, ())) for role in ("train", "validation", "test")}
    report = _report(files["train"], [targets[role] for role in own], read, sizes, account)
    del files, own, targets  # one copy of the texts less, before the splits make another
    splits = {role: Split(texts.take(portions[role].text_ids), portions[role].labels) for role in sizes if sizes[role]}
    del texts
    pa.default_memory_pool().release_unused()
    train, digest = splits["train"], _digest(task.labels, splits)
    before = _before_last_column(train.texts, portions["train"].last_lengths)
    return Corpus(task, train, splits["validation"], splits.get("test"), report, digest, before)


def load_labelled(
    source: str | None,
    config: DataConfig,
    task: Task,
    trained_columns: Sequence[str] = (),
    trained_label: str | None = None,
    trained_names: Mapping[str, str] = {},
    habits: Habits = NO_HABITS,
) -> tuple[Split, Task, DataReport]:
    """A whole labelled file for a saved model's `task`, and the task that scores it, which may have more labels.

    The `trained_` arguments are the text_columns, label_column and label_names of the model's DataReport.
    """
    config, account = config.model_copy(update={"group": None, "split": "none"}), Account()
    found = find_source(source or "-", config, account.notes)
    table = found.open(config, [*trained_columns, trained_label or ""], habits)
    rows = read_rows(table, select_labelled(table, config, trained_columns, trained_label), task.cells_are_classes)
    account.notes.extend(rows.notes)
    account.drop("not accepted", rows.rejected)
    task, targets = task.read_new(rows, config, trained_names, account.notes)
    if not targets.known.any():
        raise UserError(
            f"Column '{rows.label_column}' of {rows.name} has no labels. Use `msdf predict` for such a file."
        )
    account.drop("no label", (~targets.known).sum())
    split = Split(rows.texts.filter(targets.known).combine_chunks(), targets.values[targets.known])
    return split, task, _report(rows, [targets], len(rows.codes) + rows.rejected, {"test": len(split)}, account)


def _read_files(config: DataConfig, tables: Mapping[str, object], account: Account) -> dict[str, Rows]:
    sources = find_sources(config, tables, account.notes)
    table = sources.pop("train").open(config)
    cells_are_classes = task_class(config.task).cells_are_classes
    train = read_rows(table, select_labelled(table, config), cells_are_classes)
    files, label = {"train": train}, train.label_column or ""
    for role, source in sources.items():
        table = source.open(config, [*train.text_columns, label])
        files[role] = read_rows(table, select_like_train(table, config, train.text_columns, label), cells_are_classes)
    for role, rows in files.items():
        account.notes.extend(rows.notes)
        account.drop("not accepted" if role == "train" else f"not accepted in {role}", rows.rejected)
    return files


def _usable_rows(
    files: Mapping[str, Rows], targets: Mapping[str, Targets], config: DataConfig, account: Account
) -> tuple[pa.Array, dict[str, Portion]]:
    """The distinct texts, and each file's rows that have a text and a label."""
    texts, text_ids = number_strings([rows.texts for rows in files.values()])
    no_text, group_ids = empty_string_id(texts), _group_ids(files)
    alike = first_alike(texts) if config.same_text == "loose" else np.arange(len(texts))
    if variants := int((alike != np.arange(len(texts))).sum()):
        account.notes.append(
            f"Found {count(variants, 'near-duplicate')}: a text that differs from another only in case or spacing "
            "counts as that text, so that it does not cross the splits. Set data.same_text=exact to tell them apart."
        )
    portions = {}
    for (role, rows), ids in zip(files.items(), text_ids, strict=True):
        labels = targets[role].values if targets[role].known.any() else None
        portions[role] = Portion(ids, alike[ids], labels, group_ids.get(role), rows.last_lengths)
        if labels is None:
            continue
        # A test row is scored even with an empty text, as it is when the saved model predicts the file.
        empty = (ids == no_text) & (role != "test")
        unlabelled = ~targets[role].known & ~empty
        place = "" if role == "train" else f" in {role}"
        account.drop(f"empty text{place}", empty.sum())
        account.drop(f"no label{place}", unlabelled.sum())
        portions[role] = portions[role][~empty & ~unlabelled]
        if not len(portions[role]):
            raise UserError(f"No row of {rows.name} has both a text and a label. Check data.text.")
    return texts, portions


def _group_ids(files: Mapping[str, Rows]) -> dict[str, np.ndarray]:
    columns = {role: rows.groups for role, rows in files.items() if rows.groups is not None}
    if not columns:
        return {}
    distinct, ids = number_strings(list(columns.values()))
    return {
        role: np.where(each == empty_string_id(distinct), -1, each) for role, each in zip(columns, ids, strict=True)
    }


def _before_last_column(texts: pa.Array, last_lengths: np.ndarray | None) -> list[str]:
    if last_lengths is None:
        return []
    rows = np.flatnonzero(last_lengths)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), SAMPLE_ROWS)).round().astype(int)]
    return [texts[row].as_py()[: -last_lengths[row]].rstrip() for row in rows]


def _report(rows: Rows, parts: Sequence[Targets], read: int, splits: dict[str, int], account: Account) -> DataReport:
    """`parts` are those of one file."""
    counts = sum((part.counts for part in parts), Counter[str]())
    return DataReport(
        read=read,
        labels={label: counts[label] for label in sort_labels(counts)},
        splits=splits,
        dropped=dict(account.dropped),
        text_columns=rows.text_columns,
        label_column=rows.label_column or "",
        notes=account.notes,
        label_names=parts[0].names,
    )


def _digest(labels: Sequence[str], splits: Mapping[str, Split]) -> str:
    digest = hashlib.sha256(json.dumps([labels, {role: len(split) for role, split in splits.items()}]).encode())
    for split in splits.values():
        # take() made these arrays, so their buffers start at the first text.
        offsets = np.frombuffer(split.texts.buffers()[1], np.int64, len(split) + 1)
        digest.update(offsets.data)
        digest.update(split.texts.buffers()[2][: offsets[-1]])
        digest.update(b"" if split.labels is None else split.labels.tobytes())
    return digest.hexdigest()[:16]
