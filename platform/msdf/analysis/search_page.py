"""What the page of a search, or of a single training run, shows."""

from typing import Any

from msdf.analysis import mistakes, search_tables
from msdf.analysis.outcome import Outcome, outcome_of, ranked, search_trials
from msdf.analysis.parameters import importance, varied_parameters
from msdf.analysis.plots.canvas import BLUE, FAINT, ORANGE
from msdf.analysis.plots.curves import Bundle, curve_plots
from msdf.analysis.plots.search import cost_plot, parameter_plot, progress_plot
from msdf.search.view import StudyView, Trial

MOST_PARAMETER_PLOTS = 12
MOST_CURVES = 20  # of each kind of trial
TRIALS_PER_PARAMETER, ENOUGH_TRIALS = 10, 30  # what importance needs to be more than a hint


def search_page(view: StudyView) -> dict[str, Any]:
    outcome = outcome_of(view)
    page = {
        "outcome": outcome,
        "scores": search_tables.score_table(view, outcome),
        "curves": curve_plots(_bundles(view, outcome), view.job.search.metric),
    }
    return page | _search(view, outcome) | _mistakes(view, outcome.trial) if outcome else page


def _search(view: StudyView, outcome: Outcome) -> dict[str, Any]:
    metric, trials = view.job.search.metric, search_trials(view)
    scored, reruns = ranked(trials, metric), search_tables.rerun_table(view, outcome)
    if len(trials) < 2 or not scored:
        return {"reruns": reruns}
    best = next((trial for trial in scored if trial.number == outcome.number), scored[0])
    parameters = varied_parameters(trials, metric)
    shares = importance(parameters, metric)
    parameters.sort(key=lambda parameter: -shares.get(parameter.key, 0))
    overview = progress_plot(trials, best, metric, view.floor.get("validation", {}).get(metric))
    return {
        "reruns": reruns,
        "overview": [plot for plot in (overview, cost_plot(trials, best, metric)) if plot],
        "leaders": search_tables.leader_table(view, outcome, [parameter.key for parameter in parameters]),
        "importance": shares,
        "trials_had": len(scored) + sum(trial.state == "pruned" for trial in trials),
        "trials_needed": max(ENOUGH_TRIALS, TRIALS_PER_PARAMETER * len(parameters)),
        "parameter_plots": [parameter_plot(parameter, best, metric) for parameter in parameters[:MOST_PARAMETER_PLOTS]],
        "parameter_count": len(parameters),
    }


def _bundles(view: StudyView, outcome: Outcome | None) -> list[Bundle]:
    others = [trial for trial in search_trials(view) if outcome is None or trial is not outcome.trial]
    unfinished = [trial for trial in others if trial.state != "complete" and trial.curve]
    complete = ranked(others, view.job.search.metric)
    bundles = [
        Bundle("pruned or unfinished", FAINT, unfinished[-MOST_CURVES:], 0.8),
        Bundle(
            f"the next {MOST_CURVES} best" if complete[MOST_CURVES:] else "complete", BLUE, complete[:MOST_CURVES], 0.8
        ),
    ]
    if outcome:
        bundles.append(Bundle(f"trial {outcome.trial.number}", ORANGE, [outcome.trial], 2.2))
    return [bundle for bundle in bundles if bundle.trials]


def _mistakes(view: StudyView, trial: Trial) -> dict[str, Any]:
    """Always on validation: a user who studied the test rows' mistakes would tune to them next."""
    probabilities = view.probabilities(trial, "validation")
    if probabilities is None or "validation" not in view.rows:
        return {}
    evaluated = view.rows["validation"], probabilities, view.labels
    return {
        "confusion": mistakes.confusion(*evaluated),
        "classes": mistakes.class_table(*evaluated),
        "mistakes": mistakes.confident_mistakes(*evaluated),
    }
