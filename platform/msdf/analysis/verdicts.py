"""An ablation's result: each variant's scores, and its verdict against the reference.

A verdict allows for both seed noise and the sampling of evaluation rows. docs/statistics.md gives the method.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import hypot
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from msdf.search.view import StudyView, Trial, Variant
from msdf.tasks.intervals import Measurement, row_variance
from msdf.tasks.task import Scores, find_metric

FALSE_CLAIM_RATE = 0.05  # for a whole study, shared among its comparisons
# Each comparison adds this many imagined rows of the greatest possible effect, half in favour of each side. Without
# them, two models that differ on few rows would get a very narrow interval. Four brings verdicts on a few rows close
# to those of the exact sign test.
IMAGINED_ROWS = 4
# A graded metric needs fewer: its most telling row is worth several ordinary mistakes.
IMAGINED_GRADED_ROWS = 2
# Standard deviations of the two sides' difference on classes that have no score in the sample, as shares of the
# score's range: for each class by itself, and for all of them moving together.
UNSCORED_EACH, UNSCORED_TOGETHER = 0.5, 0.15
VERDICTS = {1: "better", 0: "unclear", -1: "worse"}

Pairs = list[tuple[Measurement, Measurement]]  # the reference's run and the variant's, on each seed
Judged = dict[str, Any]
"""One entry of summary.json's `variants`; docs/statistics.md lists its fields."""


@dataclass(frozen=True)
class Comparison:
    paired: int  # seeds on which both sides have a result
    delta: float | None = None  # the variant's score less the reference's
    margin: float | None = None  # half the interval's width
    verdict: str = "unclear"


def compare(
    reference: Mapping[int, Measurement], variant: Mapping[int, Measurement], metric: str, comparisons: int
) -> Comparison:
    """Compare two sets of runs, each by seed, as one of a study's `comparisons`."""
    seeds = sorted(reference.keys() & variant.keys())
    if not seeds:
        return Comparison(paired=0)
    seed_deltas = np.array([variant[seed].value - reference[seed].value for seed in seeds])
    delta = float(seed_deltas.mean())
    if len(seeds) == 1:
        return Comparison(paired=1, delta=delta)
    pairs = [(reference[seed], variant[seed]) for seed in seeds]
    margin = float(margin_of_error(seed_deltas, _variance_over_rows(pairs, metric), comparisons)) + _bias(pairs, delta)
    return Comparison(len(seeds), delta, margin, _verdict(delta, margin, metric))


def compare_models(reference: Measurement, other: Measurement, metric: str, comparisons: int) -> Comparison:
    """Two models as they are. The margin covers the sampling of rows, and not what other seeds would have given."""
    pairs, delta = [(reference, other)], other.value - reference.value
    margin = float(ndtri(_level(comparisons))) * _variance_over_rows(pairs, metric) ** 0.5 + _bias(pairs, delta)
    return Comparison(1, delta, margin, _verdict(delta, margin, metric))


def _level(comparisons: int) -> float:
    return 1 - FALSE_CLAIM_RATE / (2 * comparisons)


def _verdict(delta: float, margin: float, metric: str) -> str:
    return VERDICTS[int(direction(find_metric(metric).merit(delta), margin))]


def _variance_over_rows(pairs: Pairs, metric: str) -> float:
    """SE_rows squared: what the rows show, and what they could hide."""
    row_deltas = np.mean([second.influence - first.influence for first, second in pairs], axis=0)
    blind = [run.blind for pair in pairs for run in pair]
    step = fmean(spots.fall + spots.rise for spots in blind)
    imagined = (IMAGINED_GRADED_ROWS if find_metric(metric).graded else IMAGINED_ROWS) * step**2
    unscored = fmean(
        (UNSCORED_EACH * hypot(*spots.unscored)) ** 2 + (UNSCORED_TOGETHER * sum(spots.unscored)) ** 2
        for spots in blind
    )
    return float(row_variance(np.square(row_deltas).sum(), len(row_deltas))) + imagined + float(unscored)


def _bias(pairs: Pairs, delta: float) -> float:
    """How far the difference moves when both sides are read at their lowest, or both at their highest."""
    lows = fmean(second.blind.low - first.blind.low for first, second in pairs)
    highs = fmean(second.blind.high - first.blind.high for first, second in pairs)
    return max(abs(lows - delta), abs(highs - delta))


def margin_of_error(seed_deltas: np.ndarray, variance_over_rows: float | np.ndarray, comparisons: int) -> np.ndarray:
    """sqrt((t * SE_seeds)^2 + (z * SE_rows)^2) at Bonferroni's level. Seeds lie along the last axis.

    Each source of noise keeps its own quantile: pooling the degrees of freedom trusts three seeds too much
    whenever they happen to agree.
    """
    seeds = seed_deltas.shape[-1]
    level = _level(comparisons)
    from_seeds = stdtrit(seeds - 1, level) ** 2 * seed_deltas.var(-1, ddof=1) / seeds
    from_rows = ndtri(level) ** 2 * variance_over_rows
    return np.sqrt(from_seeds + from_rows)


def direction(gain: float | np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """The sign of a gain whose interval excludes zero, else 0."""
    return np.sign(gain) * (np.abs(gain) > margin)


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
    return {name for trial in view.trials if (name := trial.settings.get("train.rare_class")) in view.task.labels}


def _read_runs(view: StudyView, variant: Variant) -> _Runs:
    runs, split = _Runs(), view.job.ablation.split
    for trial in view.trials:
        if trial.variant != variant.name:
            continue
        if trial.state == "failed":
            runs.failed.add(trial.seed)
        if trial.state != "complete" or split not in view.rows:
            continue
        predictions, labels = view.predictions(trial, split), view.rows[split].labels
        if predictions is None or not np.isfinite(predictions).all():
            runs.failed.add(trial.seed)
            continue
        runs.measured[trial.seed] = view.task.measure(labels, predictions, study_metric(view))
        runs.scores[trial.seed] = view.task.score(labels, predictions) | _rare_recall(view, trial, labels, predictions)
    runs.failed -= runs.measured.keys()  # a later attempt succeeded
    return runs


def _rare_recall(view: StudyView, trial: Trial, labels: np.ndarray, predictions: np.ndarray) -> Scores:
    name = trial.settings.get("train.rare_class")
    if name is None and len(named := rare_classes(view)) == 1:
        name = named.pop()  # a balanced reference names no rare class, so use the one that the variants name
    if name not in view.task.labels:
        return {}
    rare = view.task.per_class(labels, predictions)[name]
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
