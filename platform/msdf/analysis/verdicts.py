"""An ablation's result: each variant's scores, and its verdict against the reference."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np

from msdf.analysis.comparison import Comparison, compare
from msdf.analysis.influence import Measurement, measure
from msdf.search.view import StudyView, Trial, Variant
from msdf.tasks.metrics import per_class, score
from msdf.tasks.task import Scores

Judged = dict[str, Any]
"""One entry of summary.json's `variants`; docs/statistics.md lists its fields."""


@dataclass
class _Runs:
    """What one variant's trials gave, by seed."""

    measured: dict[int, Measurement] = field(default_factory=dict)
    scores: dict[int, Scores] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)


def study_metric(view: StudyView) -> str:
    return (view.kind == "ablate" and view.job.ablation.metric) or view.job.search.metric


def judge(view: StudyView) -> list[Judged]:
    if not view.variants:
        return []
    first, *others = view.variants
    metric = study_metric(view)
    reference = _read_runs(view, first)
    itself = Comparison(len(reference.measured), 0.0 if reference.measured else None, verdict="reference")
    judged = [_entry(first, reference, itself, metric)]
    for variant in others:
        runs = _read_runs(view, variant)
        # The correction counts every planned comparison, so a study in progress is judged no more leniently.
        judged.append(_entry(variant, runs, compare(reference.measured, runs.measured, metric, len(others)), metric))
    return judged


def rare_classes(view: StudyView) -> set[str]:
    return {name for trial in view.trials if (name := trial.settings.get("train.rare_class")) in view.labels}


def _read_runs(view: StudyView, variant: Variant) -> _Runs:
    runs, split = _Runs(), view.job.ablation.split
    for trial in view.trials:
        if trial.variant != variant.name:
            continue
        if trial.state == "failed":
            runs.failed.add(trial.seed)
        if trial.state != "complete" or split not in view.rows:
            continue
        probabilities, labels = view.probabilities(trial, split), view.rows[split].labels
        if probabilities is None or not np.isfinite(probabilities).all():
            runs.failed.add(trial.seed)
            continue
        runs.measured[trial.seed] = measure(labels, probabilities, study_metric(view))
        runs.scores[trial.seed] = score(labels, probabilities) | _rare_recall(view, trial, labels, probabilities)
    runs.failed -= runs.measured.keys()  # a later attempt succeeded
    return runs


def _rare_recall(view: StudyView, trial: Trial, labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    name = trial.settings.get("train.rare_class")
    if name is None and len(named := rare_classes(view)) == 1:
        name = named.pop()  # a balanced reference names no class, yet it is the figure to compare with
    if name not in view.labels:
        return {}
    rare = per_class(labels, probabilities, view.labels)[name]
    return {"rare_recall": rare["recall"]} if rare["support"] else {}


def _entry(variant: Variant, runs: _Runs, comparison: Comparison, metric: str) -> Judged:
    by_metric: dict[str, list[float]] = {}
    for scores in runs.scores.values():
        for name, value in scores.items():
            by_metric.setdefault(name, []).append(value)
    means = {name: fmean(values) for name, values in by_metric.items()}
    spreads = {name: stdev(values) for name, values in by_metric.items() if len(values) > 1}
    delta, margin = comparison.delta, comparison.margin
    return {
        "name": variant.name,
        "mean": means.get(metric),
        "std": spreads.get(metric),
        "delta": delta,
        "interval": None if delta is None or margin is None else [delta - margin, delta + margin],
        "verdict": comparison.verdict,
        "detectable": margin,
        "seeds": len(runs.measured),
        "paired": comparison.paired,
        "failed": len(runs.failed),
        "origin": variant.origin,
        "changes": dict(variant.changes),
        "scores": means,
        "scores_std": spreads,
    }
