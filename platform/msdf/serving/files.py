"""A loaded model on the user's files and tables.

The readers are imported where they are used, because a model served by MLflow lacks their libraries.
"""

import csv
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pyarrow as pa

from msdf.analysis.wording import as_text
from msdf.config.schema import DataConfig
from msdf.data.table import ReadOptions
from msdf.errors import UserError
from msdf.marks import shown
from msdf.models import saved
from msdf.serving.model import WINDOW, Model, is_table
from msdf.tasks.own_metric import score_name
from msdf.tasks.task import Task

if TYPE_CHECKING:
    from msdf.data.corpus import DataReport, Split

Kept = Mapping[str, deque[str]]  # by column, the cells that go beside the answers, as far as they have been read

# The `data` keys that new files are read with, and the value of each in a model that does not state it.
READING_KEYS = {
    **dict.fromkeys(("separator", "quoting", "encoding", "header", "sheet", "pair")),
    "long_columns": "start",
}


def strings(texts: pa.Array) -> Iterable[str]:
    return chain.from_iterable(texts[start : start + WINDOW].to_pylist() for start in range(0, len(texts), WINDOW))


def note(text: str) -> None:
    from msdf.terminal.screen import printable

    print(f"Note: {printable(text)}", file=sys.stderr)


def _read_options(card: saved.Card, config: DataConfig) -> ReadOptions:
    if config.pair and not card.job["data"].get("pair"):
        raise UserError("data.pair: this model was not trained on pairs.")
    reading = {key: card.job["data"].get(key, unstated) for key, unstated in READING_KEYS.items()}
    return ReadOptions(
        config, card.text_columns, labels={*card.labels, *card.label_names}, trained=DataConfig(**reading)
    )


def file_texts(model: Model, source: Any, config: DataConfig, keep: Sequence[str] = ()) -> tuple[Iterable[Any], Kept]:
    """The texts to predict, and the columns to `keep`. A folder of documents gives the name of each one's file."""
    from msdf.data.rows import stream_documents, stream_texts
    from msdf.data.sources import document_files

    is_path, options = isinstance(source, str | os.PathLike | None), _read_options(model.card, config)
    if not (is_path or is_table(source) or isinstance(source, Mapping)):
        if keep:
            raise UserError("keep: these texts have no columns. Give a table or a file.")
        return source, {}
    as_rows = config.separator or config.text or config.config or keep
    if is_path and (folder := Path(source or "-")).is_dir() and not as_rows and (files := document_files(folder)):
        names = (os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace") for path in files)
        return stream_documents(folder, files, options, note), {"file": deque(names)}
    kept = {name: deque[str]() for name in keep}
    return chain.from_iterable(stream_texts(source, options, note, kept)), kept


def _header(model: Model, kept: Kept, probabilities: bool, with_text: bool) -> list[str]:
    answers = [*model.task.answer_types, *(f"p_{label}" for label in model.task.labels * probabilities)]
    last = ["text"] * with_text
    return [*answers, *(f"given_{name}" if name in answers + last else name for name in kept), *last]


def _rows(model: Model, texts: Iterable[str], kept: Kept, probabilities: bool, with_text: bool) -> Iterator[list[Any]]:
    """A window's at a time."""
    for window, predictions in model.windows(texts):
        columns = list(model.task.answers(predictions).values())
        columns += predictions.T[: model.task.outputs].tolist() if probabilities else []
        columns += [[cells.popleft() for _ in window] for cells in kept.values()]
        columns += [list(map(shown, window))] if with_text else []
        yield list(zip(*columns, strict=True))


def prediction_rows(model: Model, texts: Iterable[str], kept: Kept, probabilities: bool) -> list[dict[str, Any]]:
    header, windows = _header(model, kept, probabilities, False), _rows(model, texts, kept, probabilities, False)
    return [dict(zip(header, row, strict=True)) for row in chain.from_iterable(windows)]


def write_predictions(
    model: Model,
    texts: Iterable[str],
    output: TextIO,
    probabilities: bool = False,
    with_text: bool = False,
    kept: Mapping[str, deque[str]] = {},
) -> None:
    windows = _rows(model, texts, kept, probabilities, with_text)
    first = next(windows, [])  # so that a file that cannot be read gives an error and no header
    for rows in chain([[_header(model, kept, probabilities, with_text)], first], windows):
        write_csv(rows, output)


def write_csv(rows: Iterable[Iterable[Any]], output: TextIO) -> None:
    csv.writer(output, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    output.flush()


def _cell(value: Any) -> str:
    # Nine digits give a float32 back exactly.
    return f"{value:.9g}" if isinstance(value, float) else as_text(answer_text(value))


def answer_text(value: Any) -> str:
    """Several labels are a JSON list."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)


def read_labelled(
    model: Model, source: Any, config: DataConfig, trust_code: bool
) -> tuple["Split", Task, "DataReport"]:
    """With the task that scores the model there. It lacks the study's own metric, unless that code is trusted."""
    from msdf.data.corpus import load_labelled

    card = model.card
    options = replace(_read_options(card, config), label_column=card.label_column)
    split, task, report = load_labelled(source, options, model.task, card.label_names)
    if task.own and not task.own.may_run(trust_code):
        report.notes.append(f"Left out {task.own.name}, which is code that the model brings. --trust-code runs it.")
        task = replace(task, own=None)
    return split, task, report


def metric_of(model: Model, task: Task) -> str:
    """The study's, if the task can score it."""
    metric = score_name(model.card.job["search"]["metric"])
    return metric if metric in task.metric_names else task.default_metric


def evaluate_file(model: Model, source: Any, config: DataConfig, trust_code: bool = False) -> dict[str, Any]:
    split, task, report = read_labelled(model, source, config, trust_code)
    assert split.labels is not None
    scores = task.evaluate(split.labels, model.predictions(strings(split.texts)), metric_of(model, task))
    return {"rows": len(split), **scores, "data": asdict(report)}
