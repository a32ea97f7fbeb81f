"""The report's figures, drawn with matplotlib as inline SVG. Margins are fixed, which spares a layout pass."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from msdf.analysis.costs import cost, costs_differ, pareto_front
from msdf.analysis.finding import ranked, value_of
from msdf.analysis.importance import Parameter, choices, is_number
from msdf.analysis.verdicts import Judged
from msdf.analysis.wording import (
    baseline_label,
    columns,
    count,
    metric_heading,
    one_line,
    scale,
    setting,
)
from msdf.models.heads.options import SIGNAL_CURVES, Curve
from msdf.search.view import StudyView, Trial
from msdf.tasks.task import find_metric

INK, MUTED, FAINT, GRID = "#1c2430", "#667085", "#b4bcc8", "#e9ecf1"
BLUE, ORANGE, GREEN, RED = "#2563b8", "#d9730d", "#16805a", "#c2362f"
PALETTE = (BLUE, ORANGE, GREEN, RED, "#7d53c1", "#0e9bb0", "#c8559c", "#8a6a3b", "#8a9a1b", "#4a5565")

# Widths in inches. The page draws an inch as 100 pixels, and a phone shrinks the wider by a quarter.
HALF, THIRD = 4.65, 3.05
COLUMN_WIDTH = 0.09  # of one character of a label
MOST_VECTOR_DOTS = 500

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, for the browser to set in a font that has its glyphs
    "svg.hashsalt": "msdf",  # the same study gives the same page
    "text.parse_math": False,
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "grid.color": GRID,
    "xtick.color": FAINT,
    "xtick.labelcolor": MUTED,
    "ytick.left": False,
    "ytick.labelcolor": MUTED,
    "lines.markeredgewidth": 0,
}
MOST_NAMED_ON_FRONT = 6
MOST_SIGNALS = 4

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    svg: Markup
    legend: dict[str, str] = field(default_factory=dict)  # colours by name; the page sets it, so that it can wrap
    note: str = ""


@contextmanager
def plot_style() -> Iterator[None]:
    """Draw inside this. A user's matplotlibrc does not reach the report."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # matplotlib only measures the text
        defaults = {key: matplotlib.rcParamsDefault[key] for key in matplotlib.rcParamsDefault if key != "backend"}
        matplotlib.rcParams.update(defaults | _STYLE)
        yield


def _new_axes(width: float, height: float = 2.7, bottom: float = 0.5) -> Axes:
    figure, left, right = Figure(figsize=(width, height)), 0.65, 0.25
    axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.1) / height))
    # Ticks are most of the cost of drawing, so there are few.
    axes.xaxis.set_major_locator(MaxNLocator(round(width) + 1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def _to_svg(axes: Axes) -> Markup:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.savefig(
        text, format="svg", dpi=200, transparent=True, metadata=dict.fromkeys(("Date", "Format", "Type", "Creator"))
    )
    width, height = figure.get_size_inches() * 72
    body = text.getvalue().split("<svg", 1)[1].split(">", 1)[1]
    return Markup(f'<svg viewBox="0 0 {width:g} {height:g}">{body}')  # matplotlib has escaped the text in it


def _dots(axes: Axes, x: Sequence[float], y: Sequence[float], color: str, **style: Any) -> None:
    """A scatter. A crowded one is embedded as a picture, which keeps the page small."""
    crowded = len(x) > MOST_VECTOR_DOTS
    style = {"marker": "o", "markersize": 2.5 if crowded else 5, "alpha": 0.4 if crowded else 0.65} | style
    axes.plot(x, y, linestyle="none", color=color, rasterized=crowded, **style)


def _mark_best(axes: Axes, x: float, y: float) -> None:
    _dots(axes, [x], [y], ORANGE, markersize=8.5, alpha=1, markeredgecolor="white", markeredgewidth=1, zorder=5)


def _baseline_line(axes: Axes, baseline: tuple[str, float] | None, metric: str) -> dict[str, str]:
    """Draw the stronger baseline if one is known, and return its entry for the legend."""
    if baseline is None:
        return {}
    axes.axhline(baseline[1] * scale(metric), color=MUTED, linestyle=(0, (4, 3)), linewidth=1)
    return {f"{baseline_label(baseline[0])} (dashed)": MUTED}


def _log_x(axes: Axes) -> None:
    """A logarithmic x axis with plain labels. Call it after plotting."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = (1,) if high / low > 100 else (1, 3) if high / low > 12 else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=5) if high / low > 5 else MaxNLocator(3))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: setting(float(value))))


def _choice_x(axes: Axes, names: list[str]) -> str:
    """One tick for each choice. Names too long to stand side by side are numbered, and the key is returned."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    room = axes.get_position().width * figure.get_size_inches()[0] / len(names) / COLUMN_WIDTH
    axes.set_xlim(-0.5, len(names) - 0.5)
    if max(map(columns, names)) + 1 <= room:
        axes.set_xticks(range(len(names)), names)
        return ""
    places = range(0, len(names), math.ceil(4 / room))
    axes.set_xticks(places, [f"#{place + 1}" for place in places])
    return "\n".join(f"#{place} {name}" for place, name in enumerate(names, 1))


def progress_plot(trials: list[Trial], best: Trial, metric: str, baseline: tuple[str, float] | None) -> Plot:
    clock = running_seconds(trials)
    unit, seconds = ("minutes", 60) if max(clock.values()) > 180 else ("seconds", 1)
    scored = sorted(ranked(trials, metric), key=lambda trial: clock[trial.number])
    x, y = [clock[trial.number] / seconds for trial in scored], _heights(scored, metric)
    record = (np.minimum if find_metric(metric).mode == "min" else np.maximum).accumulate(y)
    axes = _new_axes(HALF)
    _dots(axes, x, y, BLUE)
    axes.step([*x, max(clock.values()) / seconds], [*record, record[-1]], where="post", color=INK, linewidth=1.3)
    _mark_best(axes, clock[best.number] / seconds, _heights([best], metric)[0])
    axes.set_xlim(left=0)
    axes.set_xlabel(f"{unit} of searching")
    legend = {"best so far": INK, f"trial {best.number}": ORANGE} | _baseline_line(axes, baseline, metric)
    return Plot(f"{metric_heading(metric)} over time", _to_svg(axes), legend)


def running_seconds(trials: list[Trial]) -> dict[int, float]:
    """When each trial ended, on a clock that stops while no trial runs, as before a study is resumed."""
    clock: dict[int, float] = {}
    idle = busy_until = 0.0
    for trial in sorted(trials, key=lambda trial: trial.started):
        idle += max(0.0, trial.started - busy_until)
        busy_until = max(busy_until, trial.started + trial.seconds)
        clock[trial.number] = trial.started + trial.seconds - idle
    return clock


def parameter_plot(parameter: Parameter, best: Trial, metric: str) -> Plot:
    axes = _new_axes(THIRD, 2.2, bottom=0.3)
    names = [] if parameter.continuous else choices(parameter.values)
    places = {}
    for trial, value in zip(parameter.trials, parameter.values, strict=True):
        if names:
            sideways = 0.4 * (trial.number * 0.618 % 1 - 0.5)  # so that the trials of one choice do not hide each other
            places[trial.number] = names.index(setting(value)) + sideways
        elif is_number(value):
            places[trial.number] = value
    placed = [trial for trial in parameter.trials if trial.number in places]
    scored = [trial for trial in placed if value_of(trial, metric) is not None]
    _dots(axes, [places[trial.number] for trial in scored], _heights(scored, metric), BLUE)
    # By its value, as an extension is not among the parameter's trials.
    twins = [
        t for t in placed if parameter.key in best.params and t.params[parameter.key] == best.params[parameter.key]
    ]
    if twins:
        _mark_best(axes, places.get(best.number, places[twins[0].number]), _heights([best], metric)[0])
    pruned = [trial for trial in placed if trial.state == "pruned" and trial.last_score(metric) is not None]
    hollow = {"markerfacecolor": "none", "markeredgewidth": 1}
    _dots(axes, [places[trial.number] for trial in pruned], _heights(pruned, metric), MUTED, **hollow)
    axes.margins(y=0.12)
    note = _choice_x(axes, names) if names else ""
    if not names and parameter.logarithmic:
        _log_x(axes)
    if unplaced := [value for value in parameter.values if not names and not is_number(value)]:
        note = f"Not shown: {count(len(unplaced), 'trial')} with {' or '.join(choices(unplaced))}."
    return Plot(one_line(parameter.key), _to_svg(axes), note=note)


def cost_plot(trials: list[Trial], best: Trial, metric: str) -> Plot | None:
    timed = [trial for trial in ranked(trials, metric) if trial.inference_ms]
    if not costs_differ(timed):
        return None
    front, costs = pareto_front(timed, metric), list(map(cost, timed))
    axes = _new_axes(HALF)
    _dots(axes, costs, _heights(timed, metric), FAINT, alpha=0.8)
    axes.step(
        list(map(cost, front)), _heights(front, metric), "o-", where="post", color=BLUE, linewidth=1.3, markersize=5
    )
    if best.inference_ms:
        _mark_best(axes, best.inference_ms, _heights([best], metric)[0])
    if max(costs) > 10 * min(costs):
        _log_x(axes)
    axes.set_xlabel("inference, ms per row")
    named = [str(trial.number) for trial in front[-MOST_NAMED_ON_FRONT:]]
    note = f"Trials on the front, from cheapest to best: {'… ' * (len(front) > len(named))}{', '.join(named)}."
    legend = {"Pareto front": BLUE, "no better for their cost": FAINT, f"trial {best.number}": ORANGE}
    return Plot(f"{metric_heading(metric)} against cost", _to_svg(axes), legend, note)


def _heights(trials: list[Trial], metric: str) -> list[float]:
    return [(trial.last_score(metric) or 0.0) * scale(metric) for trial in trials]


@dataclass(frozen=True)
class Bundle:
    """Trials that share a colour and an entry in the legend. Later bundles are drawn on top."""

    name: str
    color: str
    trials: list[Trial]
    width: float = 1.0


def curve_plots(bundles: list[Bundle], metric: str) -> list[Plot]:
    """Loss, validation score and the head's signals during training."""
    points = [point for bundle in bundles for trial in bundle.trials for point in trial.curve]
    plots = [
        _curve_plot(bundles, "Training loss", lambda trial: _series(trial, "train_loss")),
        _curve_plot(
            bundles,
            f"{metric_heading(metric)} on validation",
            lambda trial: [(epoch, value * scale(metric)) for epoch, value in _series(trial, "validation", metric)],
        ),
        _curve_plot(
            bundles,
            f"{metric_heading(metric)} at the pruning checks",
            lambda trial: [(epoch, value * scale(metric)) for epoch, value in _series(trial, "probe")],
            "Measured on the same sample of validation rows for every trial.",
        ),
    ]
    for signal in list(dict.fromkeys(name for point in points for name in point.get("signals") or {}))[:MOST_SIGNALS]:
        plots.append(_signal_plot(bundles, signal))
    return [plot for plot in plots if plot]


def _signal_plot(bundles: list[Bundle], signal: str) -> Plot | None:
    curve = SIGNAL_CURVES.get(signal) or Curve(one_line(signal, 60))

    def path(trial: Trial) -> Points:
        points, start = _series(trial, "signals", signal), trial.settings.get(curve.start_key or "")
        # With the starting value drawn, even one evaluation shows how far the signal moved.
        return [(0.0, start), *points] if points and start is not None else points

    return _curve_plot(bundles, curve.title, path, curve.note)


def _series(trial: Trial, key: str, inner: str | None = None) -> Points:
    points = []
    for point in trial.curve:
        value: Any = point.get(key) if inner is None else (point.get(key) or {}).get(inner)
        if value is not None and math.isfinite(value):
            points.append((point["epoch"], value))
    return points


def _curve_plot(bundles: list[Bundle], title: str, read: Callable[[Trial], Points], note: str = "") -> Plot | None:
    drawn = [(bundle, lines) for bundle in bundles if (lines := [line for t in bundle.trials if (line := read(t))])]
    if not drawn:
        return None
    axes = _new_axes(HALF, 2.4)
    for bundle, lines in drawn:
        # A bundle is one artist: gaps part its lines, and a dot ends each, so that a single point shows too.
        x, y = zip(*(point for line in lines for point in (*line, (math.nan, math.nan))), strict=True)
        ends = [index - 1 for index, epoch in enumerate(x) if math.isnan(epoch)]
        size = 2.5 + 1.5 * bundle.width
        axes.plot(x, y, "o-", color=bundle.color, linewidth=bundle.width, markevery=ends, markersize=size, alpha=0.85)
    axes.set_xlim(0, 1.04 * max(line[-1][0] for _, lines in drawn for line in lines) or 1)
    axes.set_xlabel("epoch")
    legend = {bundle.name: bundle.color for bundle, _ in drawn} if len(bundles) > 1 else {}
    return Plot(title, _to_svg(axes), legend, note)


def budget_plots(variants: list[Judged], metric: str) -> list[Plot]:
    """Each variant's expected best score against the number of trials."""
    curves = {one_line(each["name"]): each["search"]["expected_best"] for each in variants if each["search"]}
    if not any(curves.values()):
        return []
    axes, legend = _new_axes(HALF), dict(zip(curves, cycle(PALETTE), strict=False))
    for name, curve in curves.items():
        axes.plot(range(1, len(curve) + 1), np.array(curve) * scale(metric), "o-", color=legend[name], markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("trials")
    note = "The mean best of that many of its trials, drawn at random. A pruned one counts as the worst complete one."
    return [Plot(f"{metric_heading(metric)}: the expected best", _to_svg(axes), legend, note)]


def sweep_plot(view: StudyView, variants: list[Judged], metric: str) -> Plot | None:
    """A score along a swept key, with a line for each value of a second key."""
    # A plan may hold named variants beside its sweep, and they have no place on this axis.
    swept = [variant for variant in variants if variant["changes"].keys() >= set(view.swept)]
    scored = [(variant, variant["changes"]) for variant in swept if metric in variant["scores"]]
    if not view.swept or len(scored) < 2:
        return None
    # Of two keys, the one with more numbers makes the better axis.
    along, *across = sorted(view.swept, key=lambda key: -len({at[key] for _, at in scored if is_number(at[key])}))
    # Values stand evenly spaced: sweeps are short lists, often of powers of two, and may hold names or null.
    names = choices([at[along] for _, at in scored])
    lines: dict[str, dict[int, Judged]] = {}
    for variant, at in scored:
        line = " ".join(f"{key}={setting(at[key])}" for key in across)
        lines.setdefault(line, {})[names.index(setting(at[along]))] = variant

    axes, legend = _new_axes(HALF, 2.9, bottom=0.3), dict(zip(lines, cycle(PALETTE), strict=False))
    for line, by_place in lines.items():
        x = sorted(by_place)
        means = np.array([by_place[place]["scores"][metric] for place in x]) * scale(metric)
        spreads = np.array([by_place[place]["scores_std"].get(metric, 0.0) for place in x]) * scale(metric)
        axes.fill_between(x, means - spreads, means + spreads, color=legend[line], alpha=0.14, linewidth=0)
        axes.plot(x, means, "o-", color=legend[line], linewidth=1.6, markersize=5)
    baseline = _baseline_line(axes, view.best_baseline(view.job.ablation.split, metric), metric)
    note = _choice_x(axes, names)
    title = f"{metric_heading(metric)} by {one_line(along)}"
    return Plot(title, _to_svg(axes), (legend if across else {}) | baseline, note)
