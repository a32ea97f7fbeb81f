"""What a search, or a single training run, has found so far."""

import math
from dataclasses import dataclass

from msdf.analysis.intervals import score_interval
from msdf.search.view import StudyView, Trial
from msdf.tasks.metrics import score
from msdf.tasks.task import Scores

HEADLINE_METRICS = ("accuracy", "macro_f1", "macro_precision", "macro_recall", "auc", "loss")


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
    """A complete trial's validation score. A pruned trial has none that compares with it."""
    value = (trial.validation or {}).get(metric) if trial.state == "complete" else None
    return value if value is not None and math.isfinite(value) else None


def ranked(trials: list[Trial], metric: str) -> list[Trial]:
    """The trials that have a score, best first."""
    return sorted((trial for trial in trials if value_of(trial, metric) is not None), key=lambda t: -t.merit(metric))


def outcome_of(view: StudyView) -> Outcome | None:
    metric = view.job.search.metric
    trial = view.winner or next(iter(ranked(search_trials(view), metric)), None)
    if trial is None or trial.validation is None:
        return None
    scores = {"validation": trial.validation}
    probabilities = view.probabilities(trial, "test") if view.winner and "test" in view.rows else None
    if probabilities is None:
        return Outcome(trial, scores, None)
    labels = view.rows["test"].labels
    scores["test"] = score(labels, probabilities)
    return Outcome(trial, scores, score_interval(labels, probabilities, metric))
