"""A labelled data set, split and checked."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from msdf.tasks.task import Task


@dataclass(frozen=True)
class Split:
    texts: pa.Array  # large_string: a third of the memory of Python strings
    labels: np.ndarray | None  # the task's targets; None for an unlabelled test file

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
    # With several text columns: for a sample of the training rows that fill the last one, the text before it.
    before_last_column: list[str] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return self.task.labels

    @property
    def splits(self) -> dict[str, Split]:
        every = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in every.items() if split is not None}
