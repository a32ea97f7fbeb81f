"""A saved model on the user's files: predictions as CSV, and scores."""

import csv
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from msdf.analysis.intervals import score_interval
from msdf.config.schema import DataConfig
from msdf.data.folders import document_files
from msdf.data.loading import load_labelled
from msdf.data.readers.habits import Habits
from msdf.data.streams import stream_documents, stream_texts
from msdf.serving.predictor import WINDOW, Predictor
from msdf.serving.saved import Card
from msdf.spreadsheet import as_text
from msdf.tasks.metrics import per_class, score
from msdf.tasks.task import load_task
from msdf.terminal.screen import printable


def strings(texts: pa.Array) -> Iterable[str]:
    return chain.from_iterable(texts[start : start + WINDOW].to_pylist() for start in range(0, len(texts), WINDOW))


def _note(text: str) -> None:
    print(f"Note: {printable(text)}", file=sys.stderr)


def _habits(card: Card) -> Habits:
    reading = {key: card.job["data"].get(key) for key in ("separator", "quoting", "encoding", "header", "sheet")}
    return Habits(DataConfig(**reading), card.text_columns, {*card.labels, *card.label_names})


def file_texts(model: Predictor, source: str | None, config: DataConfig) -> tuple[Iterable[str], list[str]]:
    """The texts to predict and, for a folder of documents, the name of each one's file."""
    folder, habits = Path(source or "-"), _habits(model.card)
    as_rows = config.separator or config.text or config.config
    if folder.is_dir() and not as_rows and (files := document_files(folder)):
        names = [os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace") for path in files]
        return stream_documents(folder, files, config, _note, habits), names
    return chain.from_iterable(stream_texts(source, config, model.card.text_columns, _note, habits)), []


def write_predictions(
    model: Predictor,
    texts: Iterable[str],
    output: TextIO,
    probabilities: bool = False,
    with_text: bool = False,
    files: Sequence[str] = (),
) -> None:
    labels, writer = model.card.labels, csv.writer(output, lineterminator="\n")
    cells = [as_text(label) for label in labels]
    windows, names = model.windows(texts), map(as_text, files)
    first = next(windows, None)  # so that a file that cannot be read gives an error and no header
    header = ["label", "confidence", *(f"p_{label}" for label in labels * probabilities)]
    writer.writerow(header + ["file"] * bool(files) + ["text"] * with_text)
    for window, chances in chain([first] if first else [], windows):
        columns = [[cells[index] for index in chances.argmax(1)], _numbers(chances.max(1))]
        columns += map(_numbers, chances.T) if probabilities else []
        columns += [list(islice(names, len(window)))] if files else []
        columns += [list(map(as_text, window))] if with_text else []
        writer.writerows(zip(*columns, strict=True))
        output.flush()


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value:.9g}" for value in values.tolist()]  # nine digits give a float32 back exactly


def scores_of(labels: np.ndarray, chances: np.ndarray, names: list[str], metric: str) -> dict[str, Any]:
    return {
        "scores": score(labels, chances),
        "metric": metric,
        "interval": list(score_interval(labels, chances, metric)),
        "per_class": per_class(labels, chances, names),
    }


def evaluate_file(model: Predictor, source: str | None, config: DataConfig) -> dict[str, Any]:
    card = model.card
    split, task, report = load_labelled(
        source,
        config,
        load_task(card.labels, None),
        card.text_columns,
        card.label_column,
        card.label_names,
        _habits(card),
    )
    assert split.labels is not None
    names = task.labels
    # A label that the model never saw has no chance.
    chances = np.pad(model.predict_proba(strings(split.texts)), ((0, 0), (0, len(names) - len(card.labels))))
    return {
        "rows": len(split),
        **scores_of(split.labels, chances, names, card.job["search"]["metric"]),
        "data": asdict(report),
    }
