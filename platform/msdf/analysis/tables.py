"""The report's tables as plain text, and an ablation's verdicts as Markdown, LaTeX and CSV."""

import csv
import io
import re
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np

from msdf.analysis.costs import cost, costs_differ
from msdf.analysis.finding import Outcome, ranked, search_trials, value_of
from msdf.analysis.verdicts import Judged, equivalence_margin, study_metric
from msdf.analysis.wording import (
    MINUS,
    MISSING,
    as_text,
    assignments,
    baseline_label,
    columns,
    count,
    duration,
    gap,
    in_percent,
    magnitude,
    mean_and_spread,
    metric_heading,
    metric_name,
    number,
    one_line,
    setting,
    span,
    verdict_words,
)
from msdf.search.view import Rows, StudyView, Trial
from msdf.tasks.task import Task

# An underscore inside a word means nothing in Markdown, and names are full of them.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # else the preceding \\ reads them as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", MINUS: "$-$", MISSING: "--"}
)
_TEXT_COLUMNS = 20
LONGEST_LABEL = 300
MOST_LISTED = 10
MOST_CLASSES_IN_MATRIX = 16
MOST_MISTAKES = 15


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold numbers, and align right
    marked: int | None = None  # the row that stands out
    caption: str = ""

    @property
    def least_width(self) -> int:
        """In pixels, roughly. Headings break between words, text breaks anywhere, and numbers do not break."""
        total = 0
        for column, (heading, *cells) in enumerate(zip(self.header, *self.rows, strict=True)):
            widest = max(map(columns, cells), default=0)
            widest = min(widest, _TEXT_COLUMNS) if column in self.text_columns else widest
            total += 18 + max(9 * widest, *(8 * columns(word) for word in heading.split()))
        return total


def markdown(table: Table) -> str:
    rule = [":--" if column in table.text_columns else "--:" for column in range(len(table.header))]
    header, *rows = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", markdown_text(table.caption), ""])


def latex(table: Table) -> str:
    alignment = "".join("l" if column in table.text_columns else "r" for column in range(len(table.header)))
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [
        r"% Needs \usepackage{booktabs}. Chinese names need XeLaTeX or LuaLaTeX with ctex.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex_text(table.caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text).translate(_HTML_ESCAPES)


def _latex_text(text: str) -> str:
    parts = re.split("(?<=-)(?=-)", text)  # two hyphens would be set as one dash
    return "{}".join(part.translate(_LATEX_ESCAPES) for part in parts)


def search_score_table(view: StudyView, outcome: Outcome | None) -> Table:
    """The model beside the baselines. Their test scores are shown only once the model has one."""
    metrics, rows = list(dict.fromkeys([view.job.metric, *view.task.headline_metrics])), []
    for split in reversed(outcome.scores) if outcome else ["validation"]:
        title = f"Trial {outcome.trial.number}" if outcome and view.kind == "tune" else "The model"
        if view.average:
            title = f"The average of trials {', '.join(map(str, view.average['trials']))}"
        title += ", refitted" * (view.refit and split == "test")
        for name, scores in (({title: outcome.scores[split]} if outcome else {}) | view.baselines(split)).items():
            rows.append(
                [
                    baseline_label(name) if name != title else name,
                    split,
                    *(number(metric, scores.get(metric)) for metric in metrics),
                ]
            )
    header = ["Model", "Split", *map(metric_heading, metrics)]
    return Table(header, rows, text_columns=(0, 1), marked=0 if outcome else None)


def leader_table(view: StudyView, outcome: Outcome, keys: list[str]) -> Table:
    metric = view.job.metric
    leaders = ranked(search_trials(view), metric)[:MOST_LISTED]
    timed = costs_differ(leaders)
    rows = [
        [
            str(trial.number),
            number(metric, value_of(trial, metric)),
            *(setting(trial.params[key]) if key in trial.params else MISSING for key in keys),
            *[magnitude(trial.inference_ms)] * timed,
            duration(trial.whole_seconds),
        ]
        for trial in leaders
    ]
    header = ["Trial", metric_heading(metric), *(key.split(".", 1)[-1] for key in keys)]
    header += [*["ms per row"] * timed, "Time"]
    texts = (column for column in range(len(header)) if any(columns(row[column]) > _TEXT_COLUMNS for row in rows))
    return Table(header, rows, (0, *texts), marked=_position(outcome.number, [trial.number for trial in leaders]))


def rerun_table(view: StudyView, outcome: Outcome) -> Table:
    metric = view.job.metric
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


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[int]]  # true classes down; where classes are left out, a last column holds them all
    left_out: int


def confusion_table(task: Task, rows: Rows, predictions: np.ndarray) -> Confusion | None:
    matrix, names = task.confusion(rows.labels, predictions), [one_line(name, LONGEST_LABEL) for name in task.labels]
    if matrix is None:
        return None
    if len(names) <= MOST_CLASSES_IN_MATRIX:
        return Confusion(names, matrix.tolist(), 0)
    shown = _most_confused(matrix)
    inside = matrix[np.ix_(shown, shown)]
    counts = np.column_stack([inside, matrix[shown].sum(1) - inside.sum(1)])
    return Confusion([names[index] for index in shown], counts.tolist(), len(names) - len(shown))


def _most_confused(matrix: np.ndarray) -> list[int]:
    """The classes of the commonest mix-ups, each next to the one that it is taken for."""
    true, predicted = np.nonzero(matrix - np.diag(np.diag(matrix)))
    order = np.argsort(-matrix[true, predicted], kind="stable")
    in_pairs = np.column_stack([true[order], predicted[order]]).ravel().tolist()
    return list(dict.fromkeys([*in_pairs, *range(len(matrix))]))[:MOST_CLASSES_IN_MATRIX]


def class_table(task: Task, rows: Rows, predictions: np.ndarray) -> Table:
    """The classes that have rows, weakest first."""
    metrics = ("precision", "recall", "f1")
    classes = sorted(task.per_class(rows.labels, predictions).items(), key=lambda item: item[1]["f1"])
    return Table(
        ["Class", "Rows", *map(metric_heading, metrics)],
        [
            [
                one_line(name, LONGEST_LABEL),
                f"{scores['support']:,}",
                *(number(metric, scores[metric]) for metric in metrics),
            ]
            for name, scores in classes
            if scores["support"]
        ],
    )


def mistake_table(task: Task, rows: Rows, predictions: np.ndarray) -> Table | None:
    mistakes = task.mistakes(rows.labels, predictions, MOST_MISTAKES)
    if mistakes is None:
        return None
    header = ["Text", *next(iter(mistakes.values()), {})]
    lines = [
        [one_line(rows.texts[row], 400), *(one_line(cell, LONGEST_LABEL) for cell in cells.values())]
        for row, cells in mistakes.items()
    ]
    return Table(header, lines, text_columns=tuple(range(len(header) - 1)))


def shown_metrics(view: StudyView, variants: list[Judged]) -> list[str]:
    """The study's metric and, where a class was made rare, that class's recall."""
    rare = any("rare_recall" in variant["scores"] for variant in variants)
    return [study_metric(view), *(["rare_recall"] if rare else [])]


def verdict_table(view: StudyView, variants: list[Judged]) -> Table:
    metrics, split = shown_metrics(view, variants), view.job.ablation.split
    metric = metrics[0]
    header = ["Variant", "Seeds", *map(metric_heading, metrics), "Difference", "95% interval", "Detectable", "Verdict"]
    rows = [
        [
            one_line(variant["name"]),
            str(variant["seeds"]) + (f" ({variant['failed']} failed)" if variant["failed"] else ""),
            *(mean_and_spread(name, variant["scores"].get(name), variant["scores_std"].get(name)) for name in metrics),
            number(metric, None if variant["verdict"] == "reference" else variant["delta"], signed=True),
            span(metric, variant["interval"], signed=True),
            number(metric, variant["detectable"]),
            verdict_words(variant),
        ]
        for variant in variants
    ]
    for title, scores in view.baselines(split).items():
        cells = (number(name, scores.get(name)) for name in metrics)
        rows.append([title[0].upper() + title[1:], MISSING, *cells, *[MISSING] * 4])
    evaluated = len(view.rows[split].labels) if split in view.rows else 0
    caption = (
        f"Mean ± standard deviation over seeds, on {count(evaluated, f'{split} row')}. Differences in "
        f"{metric_name(metric)} from the reference are paired by seed{' and in points' if in_percent(metric) else ''}. "
        f"Intervals cover seed noise and the sampling of rows, corrected for {count(len(variants) - 1, 'comparison')}. "
        "Detectable is the smallest difference that would have earned a verdict. "
        f"Equivalent means that the whole interval lies within {gap(metric, equivalence_margin(view))}."
    )
    return Table(header, rows, text_columns=(0, len(header) - 1), caption=caption)


def ablation_score_table(view: StudyView, variants: list[Judged]) -> Table:
    """Every headline score, and what each variant costs."""
    rows, typical = [], []
    for variant in variants:
        trials = [trial for trial in view.trials if trial.variant == variant["name"] and trial.state == "complete"]
        middle = sorted(trials, key=cost)[(len(trials) - 1) // 2 :][:1]
        scores = (number(metric, variant["scores"].get(metric)) for metric in view.task.headline_metrics)
        costs = [magnitude(middle[0].parameters), magnitude(middle[0].inference_ms)] if middle else [MISSING] * 2
        rows.append([one_line(variant["name"]), *scores, *costs])
        typical += middle
    header = ["Variant", *map(metric_heading, view.task.headline_metrics), "Parameters", "ms per row"]
    if costs_differ(typical):
        return Table(header, rows)
    return Table(header[:-1], [row[:-1] for row in rows], caption="No variant is clearly slower to serve than another.")


def needs_table(view: StudyView, variants: list[Judged]) -> Table | None:
    """For the variants that have no verdict, and are not shown to be equivalent either."""
    rows, split = [], view.job.ablation.split
    for variant in variants:
        if needs := variant["needs"]:
            has = {"seeds": variant["paired"], "rows": len(view.rows[split].labels)}
            more = " and ".join(name for name in has if needs[name] > has[name]) or "seeds"
            rows.append([one_line(variant["name"]), f"more {more}", f"{needs['seeds']:,}", f"{needs['rows']:,}"])
    caption = (
        "Rough totals, if each difference stays as measured. Choose them now, and do not add until a verdict appears."
    )
    return (
        Table(["Variant", "It needs", "Seeds", f"{split.title()} rows"], rows, (0, 1), caption=caption)
        if rows
        else None
    )


def search_table(variants: list[Judged], metric: str) -> Table | None:
    rows = [
        [
            one_line(variant["name"]),
            f"{search['trials']} ({search['pruned']} pruned)",
            duration(search["seconds"]),
            number(metric, next(reversed(search["expected_best"]), None)),
            assignments(search["params"]),
        ]
        for variant in variants
        if (search := variant["search"])
    ]
    return Table(["Variant", "Trials", "Time", metric_heading(metric), "Best settings"], rows, (0, 4)) if rows else None


def origin_table(variants: list[Judged]) -> Table:
    rows = [
        [one_line(variant["name"]), assignments(variant["changes"]) or "nothing", one_line(variant["origin"])]
        for variant in variants
    ]
    return Table(["Variant", "What it sets", "Its other settings"], rows, text_columns=(0, 1, 2))


def verdict_csv(view: StudyView, variants: list[Judged]) -> str:
    metrics = list(dict.fromkeys(metric for variant in variants for metric in variant["scores"]))
    fields = ["name", "split", "metric", "seeds", "failed", "mean", "std", "delta", "low", "high", "detectable"]
    fields += ["verdict", *metrics, "changes", "origin", "equivalent"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(fields)
    for variant in variants:
        low, high = variant["interval"] or (None, None)
        record = variant | variant["scores"] | {"low": low, "high": high, "changes": assignments(variant["changes"])}
        record |= {"split": view.job.ablation.split, "metric": study_metric(view)}
        writer.writerow(_csv_cell(record.get(field)) for field in fields)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    return as_text(one_line(value)) if isinstance(value, str) else value
