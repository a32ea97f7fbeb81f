"""An ablation's tables: rounded for readers, and unrounded as CSV for scripts."""

import csv
import io
from statistics import median
from typing import Any

from msdf.analysis.floor import FLOOR_NAME
from msdf.analysis.outcome import HEADLINE_METRICS
from msdf.analysis.table import Table
from msdf.analysis.verdicts import Judged, study_metric
from msdf.analysis.wording import (
    MISSING,
    assignments,
    count,
    in_percent,
    magnitude,
    mean_and_spread,
    metric_heading,
    metric_name,
    number,
    one_line,
    span,
)
from msdf.search.view import StudyView
from msdf.spreadsheet import as_text


def shown_metrics(view: StudyView, variants: list[Judged]) -> list[str]:
    """The study's metric and, where a class was made rare, that class's recall."""
    rare = any("rare_recall" in variant["scores"] for variant in variants)
    return [study_metric(view), *(["rare_recall"] if rare else [])]


def verdict_table(view: StudyView, variants: list[Judged]) -> Table:
    metrics, split = shown_metrics(view, variants), view.job.ablation.split
    metric = metrics[0]
    header = ["Variant", "Seeds", *map(metric_heading, metrics), "Difference", "95% interval", "Detectable", "Verdict"]
    rows = [
        [
            one_line(variant["name"]),
            str(variant["seeds"]) + (f" ({variant['failed']} failed)" if variant["failed"] else ""),
            *(mean_and_spread(name, variant["scores"].get(name), variant["scores_std"].get(name)) for name in metrics),
            number(metric, None if variant["verdict"] == "reference" else variant["delta"], signed=True),
            span(metric, variant["interval"], signed=True),
            number(metric, variant["detectable"]),
            variant["verdict"],
        ]
        for variant in variants
    ]
    if floor := view.floor.get(split):
        rows.append([FLOOR_NAME, MISSING, *(number(name, floor.get(name)) for name in metrics), *[MISSING] * 4])
    evaluated = len(view.rows[split].labels) if split in view.rows else 0
    caption = (
        f"Mean ± standard deviation over seeds, on {count(evaluated, f'{split} row')}. Differences in "
        f"{metric_name(metric)} from the reference are paired by seed{' and in points' if in_percent(metric) else ''}. "
        f"Intervals cover seed noise and the sampling of rows, corrected for {count(len(variants) - 1, 'comparison')}. "
        "Detectable is the smallest difference that would have earned a verdict."
    )
    return Table(header, rows, text_columns=(0, len(header) - 1), caption=caption)


def score_table(view: StudyView, variants: list[Judged]) -> Table:
    """Every headline score, and what each variant costs."""
    rows = []
    for variant in variants:
        trials = [trial for trial in view.trials if trial.variant == variant["name"] and trial.state == "complete"]
        sizes = [trial.parameters for trial in trials if trial.parameters is not None]
        times = [trial.inference_ms for trial in trials if trial.inference_ms is not None]
        scores = (number(metric, variant["scores"].get(metric)) for metric in HEADLINE_METRICS)
        costs = (magnitude(median(values) if values else None) for values in (sizes, times))
        rows.append([one_line(variant["name"]), *scores, *costs])
    return Table(["Variant", *map(metric_heading, HEADLINE_METRICS), "Parameters", "ms per row"], rows)


def origin_table(variants: list[Judged]) -> Table:
    rows = [
        [one_line(variant["name"]), assignments(variant["changes"]) or "nothing", one_line(variant["origin"])]
        for variant in variants
    ]
    return Table(["Variant", "What it sets", "Its other settings"], rows, text_columns=(0, 1, 2))


def verdict_csv(view: StudyView, variants: list[Judged]) -> str:
    metrics = list(dict.fromkeys(metric for variant in variants for metric in variant["scores"]))
    columns = ["name", "split", "metric", "seeds", "failed", "mean", "std", "delta", "low", "high", "detectable"]
    columns += ["verdict", *metrics, "changes", "origin"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for variant in variants:
        low, high = variant["interval"] or (None, None)
        record = variant | variant["scores"] | {"low": low, "high": high, "changes": assignments(variant["changes"])}
        record |= {"split": view.job.ablation.split, "metric": study_metric(view)}
        writer.writerow(_csv_cell(record.get(column)) for column in columns)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    return as_text(one_line(value)) if isinstance(value, str) else value
