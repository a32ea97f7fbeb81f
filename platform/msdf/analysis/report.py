"""A study's report: one self-contained page, and an ablation's table in three formats."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from msdf.analysis import wording
from msdf.analysis.ablation_page import ablation_page
from msdf.analysis.ablation_tables import verdict_csv
from msdf.analysis.finding import finding
from msdf.analysis.floor import floor_rows
from msdf.analysis.outcome import search_trials
from msdf.analysis.plots.canvas import plot_style
from msdf.analysis.search_page import search_page
from msdf.analysis.table import latex, markdown
from msdf.analysis.verdicts import Judged, judge, study_metric
from msdf.files import write_text
from msdf.search.view import StudyView


def write_report(view: StudyView, variants: list[Judged] | None = None) -> list[Path]:
    """Write the report into `view.out`, and return its files, the page first.

    A caller that has already run `judge(view)` can pass the result as `variants`.
    """
    variants = judge(view) if variants is None else variants
    is_ablation = view.kind == "ablate"
    with plot_style():
        page = ablation_page(view, variants) if is_ablation else search_page(view)
    texts = {"report.html": _render("ablation.html" if is_ablation else "search.html", _frame(view, variants) | page)}
    if is_ablation:
        table = page["verdicts"]
        texts |= {"table.csv": verdict_csv(view, variants), "table.md": markdown(table), "table.tex": latex(table)}
    for name, text in texts.items():
        write_text(view.out / name, text.encode(errors="replace").decode())  # a path in an error may not be UTF-8
    return [view.out / name for name in texts]


def _frame(view: StudyView, variants: list[Judged]) -> dict[str, Any]:
    """What every kind of page shows."""
    failures: dict[str, list[int]] = {}
    for trial in view.trials:
        if trial.state == "failed":
            failures.setdefault(trial.error or "No reason was recorded.", []).append(trial.number)
    train_rows = view.data.get("splits", {}).get("train", 0)
    return {
        "view": view,
        "name": wording.one_line(view.out.absolute().name),
        "metric": study_metric(view),
        "finding": finding(view, variants),
        "states": Counter(trial.state for trial in search_trials(view)),
        "seconds": sum(trial.seconds for trial in view.trials),
        "failures": sorted(failures.items(), key=lambda failure: -len(failure[1])),
        "train_rows": train_rows,
        "floor_rows": floor_rows(train_rows, len(view.labels)),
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
    return environment.get_template(template).render(context)
