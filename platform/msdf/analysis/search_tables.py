"""The tables of a search, or of a single training run."""

from statistics import fmean, stdev

from msdf.analysis.floor import FLOOR_SHORT_NAME
from msdf.analysis.outcome import HEADLINE_METRICS, Outcome, ranked, search_trials, value_of
from msdf.analysis.table import Table
from msdf.analysis.wording import MISSING, duration, magnitude, mean_and_spread, metric_heading, number, setting
from msdf.search.view import StudyView, Trial

MOST_LISTED = 10


def score_table(view: StudyView, outcome: Outcome | None) -> Table:
    """The model beside the floor. The floor's test score stays sealed for as long as the model's does."""
    metrics = list(dict.fromkeys([view.job.search.metric, *HEADLINE_METRICS]))
    models = (
        {f"Trial {outcome.trial.number}" if view.kind == "tune" else "The model": outcome.scores} if outcome else {}
    )
    rows = [
        [name, split, *(number(metric, scores[split].get(metric)) for metric in metrics)]
        for split in (reversed(outcome.scores) if outcome else ["validation"])
        for name, scores in (models | {FLOOR_SHORT_NAME: view.floor}).items()
        if split in scores
    ]
    header = ["Model", "Split", *map(metric_heading, metrics)]
    return Table(header, rows, text_columns=(0, 1), marked=0 if outcome else None)


def leader_table(view: StudyView, outcome: Outcome, keys: list[str]) -> Table:
    metric = view.job.search.metric
    leaders = ranked(search_trials(view), metric)[:MOST_LISTED]
    rows = [
        [
            str(trial.number),
            number(metric, value_of(trial, metric)),
            *(setting(trial.params[key]) if key in trial.params else MISSING for key in keys),
            magnitude(trial.inference_ms),
            duration(trial.seconds),
        ]
        for trial in leaders
    ]
    header = ["Trial", metric_heading(metric), *(key.split(".", 1)[-1] for key in keys), "ms per row", "Time"]
    return Table(header, rows, marked=_position(outcome.number, [trial.number for trial in leaders]))


def rerun_table(view: StudyView, outcome: Outcome) -> Table:
    metric = view.job.search.metric
    reruns: dict[int, list[Trial]] = {}
    for trial in view.trials:
        if trial.confirms is not None:
            reruns.setdefault(trial.confirms, []).append(trial)
    in_search = {trial.number: value_of(trial, metric) for trial in view.trials}
    rows = []
    for original, trials in reruns.items():
        values = [value for trial in trials if (value := value_of(trial, metric)) is not None]
        fresh = mean_and_spread(metric, fmean(values) if values else None, stdev(values) if values[1:] else None)
        rows.append([str(original), number(metric, in_search.get(original)), fresh, f"{len(values)} of {len(trials)}"])
    header = ["Trial", f"{metric_heading(metric)} in the search", "On fresh seeds", "Reruns complete"]
    return Table(header, rows, marked=_position(outcome.number, list(reruns)) if view.winner else None)


def _position(trial: int, trials: list[int]) -> int | None:
    return trials.index(trial) if trial in trials else None
