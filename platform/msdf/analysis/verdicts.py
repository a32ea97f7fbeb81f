"""An ablation's result: each variant's scores, and its verdict against the reference.

A verdict allows for both seed noise and the sampling of evaluation rows. docs/statistics.md gives the method.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import comb, hypot
from statistics import fmean, stdev
from typing import Any

import numpy as np

from msdf.analysis.seed_noise import dunnett, seed_margins
from msdf.search.view import StudyView, Trial, Variant, best_of
from msdf.tasks.intervals import Measurement, row_variance
from msdf.tasks.task import Scores, find_metric

USUAL_MARGIN = 0.01  # of a metric's unit: one point
_AIM = 0.8  # of the widest margin that would settle a question, as the estimate will move too
# Each comparison adds this many imagined rows of the greatest possible effect, half in favour of each side. Without
# them, two models that differ on few rows would get a very narrow interval. Four brings verdicts on a few rows close
# to those of the exact sign test.
IMAGINED_ROWS = 4
# A graded metric needs fewer: its most telling row is worth several ordinary mistakes.
IMAGINED_GRADED_ROWS = 2
# Standard deviations of the two sides' difference on classes that have no score in the sample, as shares of the
# score's range: for each class by itself, and for all of them moving together.
UNSCORED_EACH, UNSCORED_TOGETHER = 0.5, 0.15
_SEED_COUNTS = (*range(2, 11), 12, 15, 20, 30, 50, 100, 200, 500, 1000)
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
    from_rows: float = 0.0  # the margin that endless seeds would leave
    seed_variance: float = 0.0  # of one seed's difference

    @property
    def interval(self) -> list[float] | None:
        return (
            None if self.delta is None or self.margin is None else [self.delta - self.margin, self.delta + self.margin]
        )


Runs = Mapping[int, Measurement]  # by seed


def compare(
    reference: Runs, variant: Runs, metric: str, comparisons: int, others: Sequence[Runs] = (), overlap: float = 1.0
) -> Comparison:
    """As one of a study's `comparisons`. Its `others` lend their seed noise, and `overlap` is `StudyView.overlap`."""
    seeds = sorted(reference.keys() & variant.keys())
    if not seeds:
        return Comparison(paired=0)
    sides = [reference, variant, *(runs for runs in others if runs.keys() >= set(seeds))]
    scores = np.array([[runs[seed].value for seed in seeds] for runs in sides])
    delta = float((scores[1] - scores[0]).mean())
    if len(seeds) == 1:
        return Comparison(paired=1, delta=delta)
    pairs = [(reference[seed], variant[seed]) for seed in seeds]
    from_rows, bias = dunnett(comparisons) * (overlap * _variance_over_rows(pairs, metric)) ** 0.5, _bias(pairs, delta)
    # Each source of noise keeps its own quantile: pooling them trusts few seeds too much whenever they agree.
    margin = hypot(seed_margins(scores, comparisons)[0], from_rows) + bias
    variance = float((scores[1] - scores[0]).var(ddof=1))
    return Comparison(len(seeds), delta, margin, _verdict(delta, margin, metric), from_rows + bias, variance)


def compare_models(
    reference: Measurement, other: Measurement, metric: str, comparisons: int, overlap: float = 1.0
) -> Comparison:
    """Two models as they are. The margin covers the sampling of rows, and not what other seeds would have given."""
    pairs, delta = [(reference, other)], other.value - reference.value
    margin = dunnett(comparisons) * (overlap * _variance_over_rows(pairs, metric)) ** 0.5 + _bias(pairs, delta)
    return Comparison(1, delta, margin, _verdict(delta, margin, metric))


def needs(found: Comparison, equivalence: float, comparisons: int, rows: int) -> dict[str, int] | None:
    """About how many seeds and rows in all would give a verdict or show equivalence, if the difference stayed."""
    if found.delta is None or found.margin is None:
        return None
    aim = _AIM * max(abs(found.delta), equivalence - abs(found.delta))

    def from_seeds(seeds: int) -> float:
        now = max(found.margin**2 - found.from_rows**2, 0) ** 0.5  # type: ignore[operator]
        shrunk = now * dunnett(comparisons, seeds - 1) / dunnett(comparisons, found.paired - 1)
        return max(shrunk * (found.paired / seeds) ** 0.5, dunnett(comparisons) * (found.seed_variance / seeds) ** 0.5)

    def fewest_seeds(room: float) -> int:
        return next((n for n in _SEED_COUNTS if n >= found.paired and from_seeds(n) <= room), _SEED_COUNTS[-1])

    if found.from_rows < 0.9 * aim:
        return {"seeds": max(fewest_seeds((aim**2 - found.from_rows**2) ** 0.5), found.paired + 1), "rows": rows}
    seeds = max(fewest_seeds(aim / 2**0.5), found.paired)
    more = rows * found.from_rows**2 / max(aim**2 - from_seeds(seeds) ** 2, aim**2 / 2)
    return {"seeds": seeds, "rows": max(int(float(f"{more:.2g}")), rows)}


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
    return view.job.verdict_metric if view.kind == "ablate" else view.job.metric


def equivalence_margin(view: StudyView) -> float:
    return view.job.ablation.margin or USUAL_MARGIN * view.task.unit(study_metric(view))


def judge(view: StudyView) -> list[Judged]:
    if not view.variants:
        return []
    metric, split, margin = study_metric(view), view.job.ablation.split, equivalence_margin(view)
    reference, *others = (_read_runs(view, variant) for variant in view.variants)
    itself = Comparison(len(reference.measured), 0.0 if reference.measured else None, verdict="reference")
    judged = [_entry(view, view.variants[0], reference, itself)]
    for variant, runs in zip(view.variants[1:], others, strict=True):
        # The correction counts every planned comparison, so a study in progress is judged no more leniently.
        beside = [each.measured for each in others if each is not runs]
        found = compare(reference.measured, runs.measured, metric, len(others), beside, view.overlap(split))
        entry = _entry(view, variant, runs, found)
        if found.interval:
            entry["equivalent"] = max(map(abs, found.interval)) < margin
            if found.verdict == "unclear" and not entry["equivalent"]:
                entry["needs"] = needs(found, margin, len(others), len(view.rows[split].labels))
        judged.append(entry)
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


def _search_of(view: StudyView, variant: Variant) -> dict[str, Any] | None:
    if not (tries := [trial for trial in view.tuning if trial.variant == variant.name]):
        return None
    chosen = next((trial for trial in view.trials if trial.variant == variant.name), None)
    best = best_of(tries, view.job.metric)
    return {
        "trials": len(tries),
        "pruned": sum(trial.state == "pruned" for trial in tries),
        "seconds": sum(trial.seconds for trial in tries),
        "params": each.params if (each := chosen or best) else {},
        "expected_best": _expected_best(tries, view.job.metric),
    }


def _expected_best(tries: list[Trial], metric: str) -> list[float]:
    """The mean best score of 1, 2, ... of these trials, drawn without replacement. A pruned one counts as the worst."""
    sign = find_metric(metric).merit
    if not (merits := sorted(trial.merit(metric) for trial in tries if trial.state == "complete")):
        return []
    merits = merits[:1] * sum(trial.state in ("pruned", "failed") for trial in tries) + merits
    return [
        sign(sum(comb(worse, drawn - 1) / comb(len(merits), drawn) * merit for worse, merit in enumerate(merits)))
        for drawn in range(1, len(merits) + 1)
    ]


def _entry(view: StudyView, variant: Variant, runs: _Runs, comparison: Comparison) -> Judged:
    metric = study_metric(view)
    by_metric: dict[str, list[float]] = {}
    for scores in runs.scores.values():
        for name, value in scores.items():
            by_metric.setdefault(name, []).append(value)
    means = {name: fmean(values) for name, values in by_metric.items()}
    spreads = {name: stdev(values) for name, values in by_metric.items() if len(values) > 1}
    return {
        "name": variant.name,
        "mean": means.get(metric),
        "std": spreads.get(metric),
        "delta": comparison.delta,
        "interval": comparison.interval,
        "verdict": comparison.verdict,
        "equivalent": False,
        "needs": None,
        "detectable": comparison.margin,
        "seeds": len(runs.measured),
        "paired": comparison.paired,
        "failed": len(runs.failed),
        "origin": variant.origin,
        "changes": dict(variant.changes),
        "search": _search_of(view, variant),
        "scores": means,
        "scores_std": spreads,
    }
