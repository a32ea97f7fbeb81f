"""What a study has found so far, and that finding in one sentence for the report and the terminal."""

import math
from dataclasses import dataclass

from msdf.analysis.verdicts import Judged, equivalence_margin, study_metric
from msdf.analysis.wording import count, gap, level, listed, number, one_line, scored, span
from msdf.search.view import StudyView, Trial
from msdf.tasks.task import Scores, find_metric

MOST_NAMED = 3


@dataclass(frozen=True)
class Outcome:
    trial: Trial  # the winner, or the leader until there is one
    scores: dict[str, Scores]  # validation, and test once the winner has been scored there
    interval: tuple[float, float] | None  # of the test score

    @property
    def split(self) -> str:
        return "test" if "test" in self.scores else "validation"

    @property
    def number(self) -> int:
        """The search trial whose settings won, even if the kept model is one of its reruns."""
        return self.trial.number if self.trial.confirms is None else self.trial.confirms


def search_trials(view: StudyView) -> list[Trial]:
    """The points of the search, without the reruns on fresh seeds."""
    return [trial for trial in view.trials if trial.confirms is None]


def value_of(trial: Trial, metric: str) -> float | None:
    """A complete trial's validation score. None for any other trial."""
    value = (trial.validation or {}).get(metric) if trial.state == "complete" else None
    return value if value is not None and math.isfinite(value) else None


def ranked(trials: list[Trial], metric: str) -> list[Trial]:
    """The trials that have a score, best first."""
    return sorted((trial for trial in trials if value_of(trial, metric) is not None), key=lambda t: -t.merit(metric))


def outcome_of(view: StudyView) -> Outcome | None:
    metric = view.job.metric
    trial = view.winner or next(iter(ranked(search_trials(view), metric)), None)
    if trial is None or trial.validation is None:
        return None
    scores = {"validation": view.average["validation"] if view.average else trial.validation}
    predictions = view.predictions(trial, "test") if view.winner and "test" in view.rows else None
    if predictions is None:
        return Outcome(trial, scores, None)
    labels = view.rows["test"].labels
    scores["test"] = view.task.score(labels, predictions)
    return Outcome(trial, scores, view.task.interval(labels, predictions, metric))


def finding(view: StudyView, variants: list[Judged]) -> str:
    """`variants` is what `judge` returned: empty unless the study is an ablation."""
    sentence = _of_ablation(view, variants) if view.kind == "ablate" else _of_search(view)
    if sentence is None:
        sentence = _without_result(view)
    elif view.status != "finished":
        sentence = f"{'so far' if view.status == 'running' else 'in this unfinished study'}, {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _without_result(view: StudyView) -> str:
    failed = sum(trial.state == "failed" for trial in view.trials)
    if view.kind == "ablate" and view.job.ablation.split not in view.rows:
        return f"there is no result: the data has no labelled {view.job.ablation.split} split"
    if view.status == "running":
        return "no trial has finished yet" + (f", and {failed:,} failed" if failed else "")
    if failed and failed == len(view.trials):
        return f"there is no result: {'the only trial' if failed == 1 else f'all {failed:,} trials'} failed"
    return "there is no result: no trial finished"


def _of_search(view: StudyView) -> str | None:
    outcome, metric = outcome_of(view), study_metric(view)
    if outcome is None:
        return None
    value = outcome.scores[outcome.split][metric]
    tried = sum(trial.state != "running" for trial in search_trials(view))
    subject = "the model" if tried <= 1 else f"the best of {tried:,} trials"
    if view.average:
        subject = f"the average of the best {len(view.average['trials'])} of {tried:,} trials"
    if view.refit:
        subject += f", {'' if outcome.split == 'test' else 'before it was '}refitted with the validation rows,"
    sentence = f"{subject} scores {scored(metric, value)} on {outcome.split}"
    if outcome.interval:
        sentence += f" (95% interval {span(metric, outcome.interval)})"
    if (stronger := view.best_baseline(outcome.split, metric)) is None:
        return sentence
    name, baseline = stronger
    if number(metric, value) == number(metric, baseline):
        return f"{sentence}, level with {name}"
    side = "ahead of" if find_metric(metric).merit(value - baseline) > 0 else "behind"
    return f"{sentence}, {gap(metric, value - baseline)} {side} {name}"


def _of_ablation(view: StudyView, variants: list[Judged]) -> str | None:
    if all(variant["mean"] is None for variant in variants):
        return None
    (reference, *others), metric = variants, study_metric(view)
    if reference["mean"] is None:
        return f"the reference, {_name(reference)}, has no result, so nothing can be compared with it"
    standing = f"{scored(metric, reference['mean'])} on {view.job.ablation.split}"
    finished = [variant for variant in others if variant["mean"] is not None]
    if not finished:
        return f"only the reference has a result: {_name(reference)} scores {standing}"
    tested = [variant for variant in finished if variant["interval"]]
    if not tested:
        best = max(finished, key=lambda variant: find_metric(metric).merit(variant["mean"]))
        rival = _name(best) if len(finished) == 1 else f"the best of the others, {_name(best)},"
        scores = f"{_name(reference)} scores {standing} and {rival} {level(metric, best['mean'])}"
        return f"one seed gives no verdict: {scores}"
    return _of_verdicts(
        f"{_name(reference)} ({standing})", tested, len(others) - len(tested), metric, equivalence_margin(view)
    )


def _of_verdicts(reference: str, tested: list[Judged], untested: int, metric: str, margin: float) -> str:
    claims = [claim for verdict in ("better", "worse") if (claim := _claim(tested, verdict, metric))]
    unclear = [variant for variant in tested if variant["verdict"] == "unclear" and not variant["equivalent"]]
    if alike := [_name(variant) for variant in tested if variant["verdict"] == "unclear" and variant["equivalent"]]:
        names = f"{len(alike)} variants" if len(alike) > MOST_NAMED else listed(alike)
        claims.append(f"{names} {'are' if alike[1:] else 'is'} equivalent, to within {gap(metric, margin)}")
    if claims:
        clauses = [f"against {reference}, {', while '.join(claims)}"]
        if unclear:
            subject = f"{len(unclear)} others are" if unclear[1:] else f"{_name(unclear[0])} is"
            clauses.append(f"{subject} unclear")
    else:
        widest = gap(metric, max(variant["detectable"] for variant in unclear))
        clauses = [f"no variant differs clearly from {reference}", f"a gap of up to {widest} could have gone unseen"]
    if untested:
        clauses.append(f"{count(untested, 'variant')} {'has' if untested == 1 else 'have'} too few runs to judge")
    return "; ".join(clauses)


def _claim(tested: list[Judged], verdict: str, metric: str) -> str | None:
    found = sorted((v for v in tested if v["verdict"] == verdict), key=lambda variant: -abs(variant["delta"]))
    if not found:
        return None
    if len(found) > MOST_NAMED:
        return (
            f"{len(found)} variants are {verdict}, {_name(found[0])} most of all, by {gap(metric, found[0]['delta'])}"
        )
    gaps = [*(number(metric, abs(variant["delta"])) for variant in found[:-1]), gap(metric, found[-1]["delta"])]
    return f"{listed([_name(variant) for variant in found])} {'are' if found[1:] else 'is'} {verdict} by {listed(gaps)}"


def _name(variant: Judged) -> str:
    return f"“{one_line(variant['name'], 120)}”"
