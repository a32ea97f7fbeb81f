"""What a study's model gained over its first trial and over each baseline, and whether noise could explain it."""

from dataclasses import dataclass, replace

import numpy as np

from msdf.analysis.finding import Outcome, outcome_of, search_trials, value_of
from msdf.analysis.verdicts import Comparison, compare_models
from msdf.analysis.wording import gap, level, span
from msdf.search.view import FROZEN, StudyView
from msdf.tasks.task import find_metric

FIRST = "the first trial"


@dataclass(frozen=True)
class Gain:
    """One entry of summary.json's `gains`; docs/statistics.md gives the method."""

    over: str
    split: str
    score: float | None  # the rival's
    delta: float | None
    interval: list[float] | None
    verdict: str
    sentence: str


def gains_of(view: StudyView) -> list[Gain]:
    if view.kind == "ablate" or (outcome := outcome_of(view)) is None:
        return []
    metric, split = view.job.metric, outcome.split
    gains = [_over_first(view, outcome)] if len(search_trials(view)) > 1 else []
    for name, scores in view.baselines(split).items():
        theirs = view.rival_predictions("frozen" if name == FROZEN else "floor", split)
        gains.append(_gain(view, outcome, name, split, scores[metric], theirs))
    return gains


def _over_first(view: StudyView, outcome: Outcome) -> Gain:
    first, metric, split = view.trials[0], view.job.metric, outcome.split
    if (score := value_of(first, metric)) is None:
        fate = {"running": "is still running", "pruned": "was pruned"}.get(first.state, "failed")
        return Gain(FIRST, split, None, None, None, "unclear", f"The first trial {fate}, so it has no score to beat.")
    if (theirs := view.rival_predictions("first", split)) is None:
        split = "validation"
    else:
        score = view.task.score(view.rows[split].labels, theirs)[metric]
    if outcome.trial.number == first.number and not (split == "test" and (view.average or view.refit)):
        tense = "gained nothing" if view.status == "finished" else "has gained nothing so far"
        return Gain(FIRST, split, score, 0.0, None, "unclear", f"The search {tense}: no trial beat the first.")
    gain = _gain(view, outcome, FIRST, split, score, theirs)
    if outcome.trial.confirms == first.number:
        remark = "The winner has the first trial's settings, so the difference comes from the seed."
    elif outcome.trial.number == first.number:
        steps = [step for step, taken in (("averaging", view.average), ("the refit", view.refit)) if taken]
        remark = f"No trial beat the first on validation, so any difference comes from {' and '.join(steps)}."
    elif find_metric(metric).merit(gain.delta or 0) <= 0:
        remark = "The search gained nothing."
    else:
        return gain
    return replace(gain, sentence=f"{gain.sentence} {remark}")


def _gain(view: StudyView, outcome: Outcome, name: str, split: str, score: float, theirs: np.ndarray | None) -> Gain:
    metric, ours = view.job.metric, view.predictions(outcome.trial, split)
    # On validation it is the winner's own score, as an average's predictions there are not kept.
    value = outcome.scores["test"][metric] if split == "test" else value_of(outcome.trial, metric) or 0.0
    delta, comparison = value - score, Comparison(paired=0)
    if ours is not None and theirs is not None:
        # Validation chose the winner from all the trials, so each of them counts as a comparison there.
        tries = len(view.trials) if split == "validation" else 1
        rivals = len(view.baselines(split)) + (len(search_trials(view)) > 1)
        sides = (view.task.measure(view.rows[split].labels, each, metric) for each in (theirs, ours))
        comparison = compare_models(next(sides), next(sides), metric, tries * rivals, view.overlap(split))
    widest, margin = float(np.ptp(find_metric(metric).bounds)), comparison.margin
    interval = None if margin is None else [max(delta - margin, -widest), min(delta + margin, widest)]
    side = "ahead of" if find_metric(metric).merit(delta) > 0 else "behind"
    standing = "Level with" if level(metric, value) == level(metric, score) else f"{gap(metric, delta)} {side}"
    claim = "within noise" if comparison.verdict == "unclear" else "more than noise"
    noise = f"{claim} (95% interval {span(metric, interval, signed=True)})" if interval else "its noise is not known"
    whose = f" for trial {outcome.trial.number} alone" if view.average and split == "validation" else ""
    sentence = f"{standing} {name} ({level(metric, score)}) on {split}{whose}: {noise}."
    return Gain(name, split, score, delta, interval, comparison.verdict, sentence)
