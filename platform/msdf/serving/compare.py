"""`msdf compare`: paired verdicts between finished models, on rows that none of them has trained on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from msdf.analysis.verdicts import compare_models
from msdf.config.schema import DataConfig
from msdf.data.duplicates import text_digests
from msdf.errors import UserError
from msdf.search.folder import StudyFolder
from msdf.search.lineage import seen_by
from msdf.search.snapshot import read_rows
from msdf.serving.files import metric_of, read_labelled, strings
from msdf.serving.model import Model
from msdf.tasks.task import Task, task_class


def compare(
    names: Sequence[str],
    load: Callable[[str], Model],
    source: Any,
    config: DataConfig,
    metric: str | None,
    trust_code: bool,
) -> dict[str, Any]:
    """The first is the reference. Without a `source`, the rows are its study's test split."""
    if len(names) < 2:
        raise UserError("Give at least two models: the reference, and one to compare with it.")
    measured, scores, asked, first = [], [], [], None
    for name in names:
        model = load(name)
        texts, labels, task, column = _rows(model, source, config, trust_code, first or model)
        if seen := int(np.isin(text_digests(texts), seen_by(model.folder)).sum()):
            raise UserError(
                f"'{name}' has trained on {seen:,} of these {len(texts):,} rows, which would flatter it. "
                "Give a file of rows that none has seen, with --rows."
            )
        first, metric = first or model, metric or metric_of(model, task)
        if metric not in task.metric_names:
            raise UserError(f"'{name}' cannot be scored by {metric}. It has {', '.join(task.metric_names)}.")
        asked.append(_question(model, task, metric, column, own_rows=source is None))
        if differences := [key for key, value in asked[-1].items() if value != asked[0][key]]:
            raise UserError(f"'{name}' and the reference cannot be compared here, as they differ in {differences[0]}.")
        predictions = task.padded(model.predictions(strings(texts)))
        measured.append(task.measure(labels, predictions, metric))
        scores.append(task.score(labels, predictions))
    assert metric
    models = []
    for place, (name, each) in enumerate(zip(names, measured, strict=True)):
        found = compare_models(measured[0], each, metric, len(names) - 1)
        verdict, interval = (found.verdict, found.interval) if place else ("reference", None)
        entry = {"name": name, "score": each.value, "delta": found.delta, "interval": interval, "verdict": verdict}
        models.append(entry | {"scores": scores[place]})
    return {"metric": metric, "rows": len(texts), "models": models}


def _question(model: Model, task: Task, metric: str, label_column: str, own_rows: bool) -> dict[str, Any]:
    """What must be the same for two scores to measure one thing."""
    positive, card = task.saved().get("positive"), model.card
    is_general = positive is None or metric in task_class(task.variant_of).metrics
    stored = (card.labels, card.label_column, card.text_columns, model.paired) if own_rows else None
    return {
        "their task": task.problem_type,
        "the class that matters": None if is_general else (task.labels[positive or 0], task.saved()["min_precision"]),
        "the code of the metric": (task.own.source, task.own.mode) if task.own and metric == task.own.name else None,
        "their labels or columns. Give a labelled file with --rows": stored,
        "the column of labels. Set data.label": label_column,
    }


def _rows(
    model: Model, source: Any, config: DataConfig, trust_code: bool, first: Model
) -> tuple[pa.Array, np.ndarray, Task, str]:
    if source is not None:
        split, task, report = read_labelled(model, source, config, trust_code)
        assert split.labels is not None
        return split.texts, split.labels, task, report.label_column
    study = StudyFolder(first.folder.absolute().parent)
    if not (study.rows.is_file() and (rows := read_rows(study, whole=True).get("test"))):
        raise UserError(
            f"'{first.folder}' is not in a study that has its whole test rows. Give a labelled file with --rows."
        )
    if model.task.own and not model.task.own.may_run(trust_code):
        raise UserError(
            f"'{model.folder}' brings the code of {model.task.own.name}. If you trust it, add --trust-code."
        )
    return pa.array(rows.texts, pa.large_string()), rows.labels, model.task, ""
