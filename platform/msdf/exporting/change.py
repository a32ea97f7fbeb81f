"""What int8 and a cascade do to an exported model's score and speed."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from msdf.analysis.wording import level, metric_name
from msdf.config.schema import DataConfig
from msdf.search.view import Rows
from msdf.serving.files import metric_of, read_labelled, strings
from msdf.serving.model import Model
from msdf.tasks.task import Task

_MOST_ROWS = 2000


def judging_rows(
    model: Model, validation: Rows | None, source: Any, config: DataConfig, trust_code: bool
) -> tuple[Task, Rows | None]:
    if source is not None:
        split, task, _ = read_labelled(model, source, config, trust_code)
        assert split.labels is not None
        return task, Rows(list(strings(split.texts)), split.labels)
    own = model.task.own
    return replace(model.task, own=own if own and own.may_run(trust_code) else None), validation


def measure_change(model: Model, before: Model, after: Model, task: Task, rows: Rows | None) -> dict[str, Any]:
    if rows is None:
        return {"sentence": "What that changes was not measured, for lack of validation rows: give --rows."}
    chosen, metric = np.random.default_rng(0).permutation(len(rows.texts))[:_MOST_ROWS], metric_of(model, task)
    texts, scores, seconds = [rows.texts[row] for row in chosen], [], []
    for each in (before, after):
        each.predictions(texts[:8])
        began, predictions = time.perf_counter(), each.predictions(texts)
        seconds.append(time.perf_counter() - began)
        scores.append(task.score(rows.labels[chosen], task.padded(predictions))[metric])
    sentence = (
        f"On {len(texts):,} rows, {metric_name(metric)} goes from {level(metric, scores[0])} to "
        f"{level(metric, scores[1])}, at {seconds[0] / seconds[1]:.1f} times the speed of the plain float32 graph."
    )
    if model.card.refit or model.card.job["data"].get("folds"):
        sentence += " The model has trained on its validation rows, where a loss would show less than on new ones."
    measured = {"metric": metric, "rows": len(texts), "before": scores[0], "after": scores[1]}
    return measured | {"speedup": seconds[0] / seconds[1], "sentence": sentence}


def describe_change(int8: bool, share: float | None, measured: dict[str, Any]) -> dict[str, Any]:
    """`share` is that of the texts which the cascade answers, if one was asked for."""
    done = ["Its large products are in int8."] * int8
    if share:
        done += [f"A linear model of words answers the texts that it is sure of, about {share:.0%}."]
    elif share is not None:
        done += ["It has no cascade, as a linear model of words could answer too few texts."]
    return measured | {"int8": int8, "cascade": share, "sentence": " ".join([*done, measured["sentence"]])}
