"""`msdf compare`: paired verdicts between finished models, on rows that none of them has trained on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from msdf import plugins
from msdf.analysis.verdicts import compare_models
from msdf.config.schema import DataConfig
from msdf.data.duplicates import text_digests
from msdf.errors import UserError
from msdf.search.folder import StudyFolder
from msdf.search.lineage import seen_by
from msdf.search.snapshot import read_rows
from msdf.serving.files import metric_of, read_labelled, strings
from msdf.serving.model import Model
from msdf.tasks.task import Task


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
    measured, scores, first = [], [], None
    for name in names:
        model = load(name)
        texts, labels, task = _rows(model, source, config, trust_code, first or model)
        if seen := int(np.isin(text_digests(texts), seen_by(model.folder)).sum()):
            raise UserError(
                f"'{name}' has trained on {seen:,} of these {len(texts):,} rows, which would flatter it. "
                "Give a file of rows that none has seen, with --rows."
            )
        first, metric = first or model, metric or metric_of(model, task)
        if metric not in task.metric_names or task.problem_type != first.task.problem_type:
            raise UserError(
                f"'{name}' cannot be scored by {metric} as the reference is. It has {', '.join(task.metric_names)}."
            )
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


def _rows(
    model: Model, source: Any, config: DataConfig, trust_code: bool, first: Model
) -> tuple[pa.Array, np.ndarray, Task]:
    if source is not None:
        split, task, _ = read_labelled(model, source, config, trust_code)
        assert split.labels is not None
        return split.texts, split.labels, task
    study = StudyFolder(first.folder.absolute().parent)
    if not (study.rows.is_file() and (rows := read_rows(study, whole=True).get("test"))):
        raise UserError(
            f"'{first.folder}' is not in a study with labelled test rows. Give a labelled file with --rows."
        )
    if (model.task.labels, model.paired) != (first.task.labels, first.paired):
        raise UserError(f"'{model.folder}' has other labels or columns than the reference. Give a file with --rows.")
    if model.task.own and not (trust_code or plugins.is_trusted(model.task.own.source)):
        raise UserError(
            f"'{model.folder}' brings the code of {model.task.own.name}. If you trust it, add --trust-code."
        )
    return pa.array(rows.texts, pa.large_string()), rows.labels, model.task
