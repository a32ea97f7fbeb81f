"""The entry points: the user's data to a checked, split Corpus, and one labelled file for evaluation."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msdf.config.schema import DataConfig
from msdf.data.columns import SPLIT_NAMES, select_labelled, select_like_train, split_role
from msdf.data.label_columns import with_label_lists
from msdf.data.labels import sort_labels
from msdf.data.rows import Rows, read_rows
from msdf.data.sources import find_source, find_sources
from msdf.data.splitting import DataLog, make_splits
from msdf.data.table import ReadOptions, listing
from msdf.errors import UserError
from msdf.tasks.task import Scores, Targets, Task, chosen_task, task_classes


@dataclass(frozen=True)
class Split:
    texts: pa.Array  # large_string: a third of the memory of Python strings
    labels: np.ndarray | None  # the task's targets; None for an unlabelled test file
    places: np.ndarray | None = None  # in the train file, from 1; 0 for a row of another file

    def __len__(self) -> int:
        return len(self.texts)


@dataclass(frozen=True)
class DataReport:
    """What reading did to the user's rows. `msdf check --json` prints it as `data`."""

    read: int  # data rows found in the train file
    labels: dict[str, int]  # counts among those rows
    splits: dict[str, int]  # rows in train, validation and test
    dropped: dict[str, int]  # rows by reason
    text_columns: list[str]
    label_column: str
    notes: list[str] = field(default_factory=list)  # what was guessed or changed, a sentence each
    label_names: dict[str, str] = field(default_factory=dict)  # from the labels in the file to Corpus.labels


@dataclass(frozen=True)
class Corpus:
    task: Task
    train: Split
    validation: Split
    test: Split | None
    report: DataReport
    fingerprint: str  # of the labels and of every split's rows, in order
    paired: bool = False
    folds: np.ndarray | None = None  # each training row's. With folds, `validation` is `train`.

    @property
    def labels(self) -> list[str]:
        return self.task.labels

    @property
    def splits(self) -> dict[str, Split]:
        every = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in every.items() if split is not None}

    @property
    def fitted_rows(self) -> int:
        """How many rows each model trains on, at least."""
        return len(self.train) - (0 if self.folds is None else int(np.bincount(self.folds).max()))

    @property
    def has_labelled_test(self) -> bool:
        return self.test is not None and self.test.labels is not None

    def score(self, predictions: Mapping[str, np.ndarray]) -> dict[str, Scores]:
        """By split, for those that have labels."""
        labelled = ((split, self.splits[split].labels, each) for split, each in predictions.items())
        return {split: self.task.score(labels, each) for split, labels, each in labelled if labels is not None}


def load_corpus(
    config: DataConfig, seed: int, tables: Mapping[str, object] = {}, seen: np.ndarray | None = None
) -> Corpus:
    """Read, check and split the data. `tables` holds in-memory data by split, and overrides the paths.

    `seen` holds the digests of texts that must not be scored.
    """
    log = DataLog()
    files = _read_files(config, tables, log)
    read = len(files["train"].codes) + files["train"].rejected
    wanted = {"train", *({"validation", "test"} if config.test_share else {"validation"}) - set(files)}
    from_train_file = _divide_by_column(files["train"], config, wanted, log)
    files = {role: rows for role in SPLIT_NAMES if (rows := (files | from_train_file).get(role))}
    kind, evidence = _detect_task(files["train"].values, config)
    if evidence:
        log.notes.append(
            f"Took the task to be {kind.name()}, as column '{files['train'].label_column}' holds {evidence}; "
            "set data.task if that is wrong."
        )
    task, targets = kind.read(files, config, log.notes)
    if "validation" in files and not targets["validation"].known.any():
        raise UserError(f"{files['validation'].name} has no labels, and validation needs them.")
    texts, indexes = make_splits(files, targets, task, config, seed, log, seen)

    sizes = {role: len(indexes.get(role, ())) for role in SPLIT_NAMES}
    report = _report(files["train"], [targets[role] for role in from_train_file], read, sizes, log)
    del files, from_train_file, targets  # free this copy of the texts before the splits make another
    splits = {role: Split(texts.take(at.text_ids), at.labels, at.places) for role in sizes if (at := indexes.get(role))}
    del texts
    pa.default_memory_pool().release_unused()
    train, folds = splits["train"], indexes["train"].folds
    fingerprint, validation = _fingerprint(task.labels, splits, folds), splits.get("validation", train)
    return Corpus(task, train, validation, splits.get("test"), report, fingerprint, bool(config.pair), folds)


def load_labelled(
    source: object, options: ReadOptions, task: Task, trained_names: Mapping[str, str] = {}
) -> tuple[Split, Task, DataReport]:
    """Read a labelled file for a saved model's `task`. The returned task adds any labels that the model lacks.

    `trained_names` are the label_names of the model's DataReport.
    """
    config, log = options.config.model_copy(update={"group": None, "time": None, "split": "none"}), DataLog()
    options = replace(options, config=config)
    table = with_label_lists(find_source(source, config, log.notes).open(options), options)
    rows = read_rows(table, select_labelled(table, options), lambda _: task.cells_are_classes)
    log.notes.extend(rows.notes)
    log.drop("not accepted", rows.rejected)
    task, targets = task.read_new(rows, config, trained_names, log.notes)
    if not targets.known.any():
        raise UserError(
            f"Column '{rows.label_column}' of {rows.name} has no labels. Use `msdf predict` for such a file."
        )
    log.drop("no label", (~targets.known).sum())
    split = Split(rows.texts.filter(targets.known).combine_chunks(), targets.values[targets.known])
    return split, task, _report(rows, [targets], len(rows.codes) + rows.rejected, {"test": len(split)}, log)


def _detect_task(cells: Collection[str], config: DataConfig) -> tuple[type[Task], str | None]:
    """The task that the job names, or else the one for which the label cells are evidence, with that evidence."""
    if config.task is None and config.positive is None:
        for kind in task_classes().values():
            if evidence := kind.evidence(cells, config):
                return kind, evidence
    return chosen_task(config), None


def _read_files(config: DataConfig, tables: Mapping[str, object], log: DataLog) -> dict[str, Rows]:
    sources = find_sources(config, tables, log.notes)
    table = with_label_lists(sources.pop("train").open(ReadOptions(config)), ReadOptions(config))
    if table.label_lists is not None and config.task not in (None, "multi_label"):
        raise UserError(f"The labels of {table.name} lie in several columns, which does not suit {config.task}.")
    selection = select_labelled(table, ReadOptions(config))
    train = read_rows(table, selection, lambda cells: _detect_task(cells, config)[0].cells_are_classes)
    files, options = {"train": train}, ReadOptions(config, train.text_columns, train.label_column or "")
    for role, source in sources.items():
        table = with_label_lists(source.open(options), options)
        selection = select_like_train(table, options)
        files[role] = read_rows(table, selection, lambda _: _detect_task(train.values, config)[0].cells_are_classes)
    for role, rows in files.items():
        log.notes.extend(rows.notes)
        log.drop("not accepted" if role == "train" else f"not accepted in {role}", rows.rejected)
    return files


def _divide_by_column(rows: Rows, config: DataConfig, wanted: Collection[str], log: DataLog) -> dict[str, Rows]:
    """The `wanted` splits, by the train file's split column. Rows of other splits are dropped, never trained on."""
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
    log.notes.append(f"Took the splits from {column}; set data.split=none to ignore it.")
    if unknown := [mark for mark, role in roles.items() if role is None]:
        log.notes.append(f"Dropped the rows with {listing(unknown)} in {column}: that names no split.")
    which = pc.index_in(rows.splits, marks).to_numpy()
    parts = {}
    for role in (*SPLIT_NAMES, None):
        kept = np.array([each == role for each in roles.values()])[which]
        if role not in wanted:
            log.drop(f"marked {role}" if role else "no split", kept.sum())
        elif role and kept.any():
            parts[role] = rows.part(kept, f"{rows.name} ({role})")
    return parts


def _report(rows: Rows, parts: Sequence[Targets], read: int, splits: dict[str, int], log: DataLog) -> DataReport:
    """`parts` are the targets of each split that came from the file of `rows`."""
    counts = sum((part.counts for part in parts), Counter[str]())
    return DataReport(
        read=read,
        labels={label: counts[label] for label in sort_labels(counts)},
        splits=splits,
        dropped=dict(log.dropped),
        text_columns=rows.text_columns,
        label_column=rows.label_column or "",
        notes=log.notes,
        label_names=parts[0].names,
    )


def _fingerprint(labels: Sequence[str], splits: Mapping[str, Split], folds: np.ndarray | None) -> str:
    """Stored studies resume only if this is unchanged."""
    digest = hashlib.sha256(json.dumps([labels, {role: len(split) for role, split in splits.items()}]).encode())
    for split in splits.values():
        # take() made these arrays, so their buffers start at the first text.
        offsets = np.frombuffer(split.texts.buffers()[1], np.int64, len(split) + 1)
        digest.update(offsets.data)
        digest.update(split.texts.buffers()[2][: offsets[-1]])
        digest.update(b"" if split.labels is None else split.labels.tobytes())
    digest.update(b"" if folds is None else folds.tobytes())
    return digest.hexdigest()[:16]
