"""A study's report: one self-contained page, and an ablation's table in three formats."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from msdf.analysis import plots, tables, wording
from msdf.analysis.finding import Outcome, finding, outcome_of, ranked, search_trials
from msdf.analysis.forest import forest_plot
from msdf.analysis.gains import gains_of
from msdf.analysis.importance import FEWEST_TRIALS, importance, varied_parameters
from msdf.analysis.plots import BLUE, FAINT, ORANGE, PALETTE, Bundle
from msdf.analysis.verdicts import Judged, judge, rare_classes, study_metric
from msdf.files import write_text
from msdf.search.view import StudyView, Trial
from msdf.tasks.baseline import baseline_rows, probe_row_limit

MOST_PARAMETER_PLOTS = 12
MOST_CURVES = 20  # of each kind of trial
TRIALS_PER_PARAMETER, ENOUGH_TRIALS = 10, 30  # what it takes to find all but small effects


def write_report(view: StudyView, variants: list[Judged] | None = None) -> list[Path]:
    """Write the report into `view.out`, and return its files, the page first.

    A caller that has already run `judge(view)` can pass the result as `variants`.
    """
    variants = judge(view) if variants is None else variants
    is_ablation = view.kind == "ablate"
    with plots.plot_style():
        page = _ablation_page(view, variants) if is_ablation else _search_page(view)
    texts = {"report.html": _render("ablation.html" if is_ablation else "search.html", _frame(view, variants) | page)}
    if is_ablation:
        table = page["verdicts"]
        texts["table.csv"] = tables.verdict_csv(view, variants)
        texts |= {"table.md": tables.markdown(table), "table.tex": tables.latex(table)}
    for name, text in texts.items():
        write_text(view.out / name, text.encode(errors="replace").decode())  # a path in an error may not be UTF-8
    return [view.out / name for name in texts]


def _frame(view: StudyView, variants: list[Judged]) -> dict[str, Any]:
    """What every kind of page shows."""
    failures: dict[str, list[int]] = {}
    for trial in view.every_trial:
        if trial.state == "failed":
            failures.setdefault(trial.error or "No reason was recorded.", []).append(trial.number)
    train_rows = view.data.get("splits", {}).get("train", 0)
    return {
        "view": view,
        "name": wording.one_line(view.out.absolute().name),
        "metric": study_metric(view),
        "finding": finding(view, variants),
        "states": Counter(trial.state for trial in search_trials(view) + view.tuning),
        "seconds": sum(trial.seconds for trial in view.every_trial),
        "failures": sorted(failures.items(), key=lambda failure: -len(failure[1])),
        "train_rows": train_rows,
        "baseline_rows": baseline_rows(train_rows, view.task.outputs),
        "probe_rows": probe_row_limit(view.task.outputs),
    }


def _render(template: str, context: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("msdf.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["words"] = wording
    environment.filters["columns"] = wording.columns
    return environment.get_template(template).render(context)


def _search_page(view: StudyView) -> dict[str, Any]:
    outcome = outcome_of(view)
    page = {
        "outcome": outcome,
        "gains": gains_of(view),
        "scores": tables.search_score_table(view, outcome),
        "curves": plots.curve_plots(_bundles(view, outcome), view.job.metric),
    }
    return page | _search(view, outcome) | _mistakes(view, outcome.trial) if outcome else page


def _search(view: StudyView, outcome: Outcome) -> dict[str, Any]:
    metric, trials = view.job.metric, search_trials(view)
    scored, reruns = ranked(trials, metric), tables.rerun_table(view, outcome)
    if len(trials) < 2 or not scored:
        return {"reruns": reruns}
    best = next((trial for trial in scored if trial.number == outcome.number), scored[0])
    parameters = varied_parameters([trial for trial in trials if trial.is_sampled], metric)
    shares = importance(parameters, metric)
    parameters.sort(key=lambda parameter: -shares.get(parameter.key, 0))
    keys = [parameter.key for parameter in parameters] + ["train.restarts"] * any(not t.is_sampled for t in trials)
    overview = plots.progress_plot(trials, best, metric, view.best_baseline("validation", metric))
    return {
        "reruns": reruns,
        "overview": [plot for plot in (overview, plots.cost_plot(trials, best, metric)) if plot],
        "leaders": tables.leader_table(view, outcome, keys),
        "importance": {key: share for key, share in shares.items() if share},
        "no_effect": [key for key, share in shares.items() if not share],
        "trials_had": len({trial.number for parameter in parameters for trial in parameter.trials}),
        "trials_needed": max(ENOUGH_TRIALS, TRIALS_PER_PARAMETER * len(parameters)),
        "parameter_plots": [
            plots.parameter_plot(parameter, best, metric)
            for parameter in parameters[:MOST_PARAMETER_PLOTS]
            if len(parameter.trials) >= FEWEST_TRIALS
        ],
        "parameter_count": len(parameters),
    }


def _bundles(view: StudyView, outcome: Outcome | None) -> list[Bundle]:
    others = [trial for trial in search_trials(view) if outcome is None or trial is not outcome.trial]
    unfinished = [trial for trial in others if trial.state != "complete" and trial.curve]
    complete = ranked(others, view.job.metric)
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
    """Always on validation, so that a user cannot tune to the test rows."""
    predictions = view.predictions(trial, "validation")
    if predictions is None or "validation" not in view.rows:
        return {}
    evaluated = view.task, view.rows["validation"], predictions
    return {
        "confusion": tables.confusion_table(*evaluated),
        "classes": tables.class_table(*evaluated),
        "mistakes": tables.mistake_table(*evaluated),
    }


def _ablation_page(view: StudyView, variants: list[Judged]) -> dict[str, Any]:
    metrics = tables.shown_metrics(view, variants)
    sweeps = [plots.sweep_plot(view, variants, metric) for metric in metrics]
    bundles = [
        Bundle(wording.one_line(variant.name), color, [trial for trial in view.trials if trial.variant == variant.name])
        for variant, color in zip(view.variants, PALETTE, strict=False)
    ]
    return {
        "forest": forest_plot(variants, metrics[0]),
        "verdicts": tables.verdict_table(view, variants),
        "needs": tables.needs_table(view, variants),
        "searches": tables.search_table(variants, view.job.metric),
        "budgets": plots.budget_plots(variants, view.job.metric),
        "rare_classes": sorted(rare_classes(view)) if "rare_recall" in metrics else [],
        "sweeps": [plot for plot in sweeps if plot],
        "scores": tables.ablation_score_table(view, variants) if any(v["scores"] for v in variants) else None,
        "origins": tables.origin_table(variants),
        "curves": plots.curve_plots(bundles, metrics[0]),
        "variants_with_curves": len(bundles),
        "reference_settings": next((trial.settings for trial in bundles[0].trials), {}) if bundles else {},
    }
