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

from msdf.analysis.finding import ranked, value_of
from msdf.analysis.importance import Parameter, choices, is_number
from msdf.analysis.verdicts import Judged
from msdf.analysis.wording import (
    baseline_label,
    columns,
    count,
    in_percent,
    metric_heading,
    metric_name,
    number,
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

# Widths in inches. The page draws an inch as 100 pixels.
FULL, HALF, THIRD = 9.6, 4.65, 3.05
COLUMN_WIDTH = 0.075  # of one character of a label
MOST_VECTOR_DOTS = 500

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, for the browser to set in a font that has its glyphs
    "svg.hashsalt": "msdf",  # the same study gives the same page
    "text.parse_math": False,
    "font.size": 9,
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
VERDICT_COLORS = {"reference": INK, "better": GREEN, "worse": RED, "unclear": MUTED}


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


def _new_axes(width: float, height: float = 2.7, left: float = 0.55, right: float = 0.15, bottom: float = 0.5) -> Axes:
    figure = Figure(figsize=(width, height))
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
    steps = (1,) if high / low > 200 else (1, 3) if high / low > 20 else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=7) if high / low > 5 else MaxNLocator(4))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: setting(float(value))))


def _choice_x(axes: Axes, names: list[str]) -> None:
    """One tick for each choice. Names too long to stand side by side are slanted."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    box, (width, height) = axes.get_position(), figure.get_size_inches()
    slanted = max(map(columns, names)) * COLUMN_WIDTH > box.width * width / len(names)
    style: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    if slanted:
        axes.set_position((box.x0, 0.8 / height, box.width, box.y1 - 0.8 / height))
        names = [one_line(name, 16, keep_end="/" in name) for name in names]  # a hub name differs at its end
    axes.set_xticks(range(len(names)), names, **style)
    axes.set_xlim(-0.5, len(names) - 0.5)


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
    if best.number in places:
        _mark_best(axes, places[best.number], _heights([best], metric)[0])
    if pruned := [places[trial.number] for trial in placed if trial.state == "pruned"]:
        style = {"marker": "|", "markersize": 7, "markeredgewidth": 1, "transform": axes.get_xaxis_transform()}
        _dots(axes, pruned, [0.035] * len(pruned), MUTED, **style)
    axes.margins(y=0.12)
    if not scored:
        axes.set_yticks([])
    if names:
        _choice_x(axes, names)
    elif parameter.logarithmic:
        _log_x(axes)
    unplaced = [value for value in parameter.values if not names and not is_number(value)]
    note = f"Not shown: {count(len(unplaced), 'trial')} with {' or '.join(choices(unplaced))}." if unplaced else ""
    return Plot(one_line(parameter.key), _to_svg(axes), note=note)


def pareto_front(trials: list[Trial], metric: str) -> list[Trial]:
    """The trials that no other beats on both score and cost, cheapest first."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (trial.inference_ms, -trial.merit(metric))):
        if not front or trial.merit(metric) > front[-1].merit(metric):
            front.append(trial)
    return front


def cost_plot(trials: list[Trial], best: Trial, metric: str) -> Plot | None:
    timed = [trial for trial in ranked(trials, metric) if trial.inference_ms]
    if len(timed) < 2:
        return None
    front, costs = pareto_front(timed, metric), _costs(timed)
    axes = _new_axes(HALF)
    _dots(axes, costs, _heights(timed, metric), FAINT, alpha=0.8)
    axes.step(_costs(front), _heights(front, metric), "o-", where="post", color=BLUE, linewidth=1.3, markersize=5)
    if best.inference_ms:
        _mark_best(axes, best.inference_ms, _heights([best], metric)[0])
    if max(costs) > 10 * min(costs):
        _log_x(axes)
    axes.set_xlabel("inference, ms per row")
    named = [str(trial.number) for trial in front[-MOST_NAMED_ON_FRONT:]]
    note = f"Trials on the front, from cheapest to best: {'… ' * (len(front) > len(named))}{', '.join(named)}."
    legend = {"Pareto front": BLUE, "beaten on both": FAINT, f"trial {best.number}": ORANGE}
    return Plot(f"{metric_heading(metric)} against cost", _to_svg(axes), legend, note)


def _heights(trials: list[Trial], metric: str) -> list[float]:
    return [(trial.validation or {})[metric] * scale(metric) for trial in trials]


def _costs(trials: list[Trial]) -> list[float]:
    return [trial.inference_ms or 0.0 for trial in trials]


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
    axes = _new_axes(HALF, 2.4, left=0.65)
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


def forest_plot(variants: list[Judged], metric: str) -> Plot | None:
    """Each variant's difference from the reference, with its interval and verdict."""
    if all(variant["delta"] is None for variant in variants[1:]):
        return None
    names = [one_line(variant["name"], 44) for variant in variants]
    left = 0.3 + COLUMN_WIDTH * 1.1 * max(map(columns, names))
    axes = _new_axes(FULL, 0.7 + 0.36 * len(variants), left=left, right=1.6)
    axes.axvline(0, color=INK, linewidth=0.9)
    beside = axes.get_yaxis_transform()
    for row, (name, variant) in enumerate(zip(names, variants, strict=True)):
        color, is_reference = VERDICT_COLORS[variant["verdict"]], row == 0
        if variant["interval"]:
            ends = [end * scale(metric) for end in variant["interval"]]
            axes.plot(ends, [row, row], color=color, linewidth=5, alpha=0.3, solid_capstyle="butt")
        if variant["delta"] is not None:
            axes.plot(variant["delta"] * scale(metric), row, "D" if is_reference else "o", color=color, markersize=6.5)
        outcome = "no result" if variant["delta"] is None else variant["verdict"]
        if variant["delta"] is not None and not is_reference:
            outcome = f"{number(metric, variant['delta'], signed=True)} {outcome}"
        axes.annotate(name, (0, row), (-10, 0), beside, "offset points", ha="right", va="center", size=10)
        axes.annotate(outcome, (1, row), (14, 0), beside, "offset points", va="center", size=10, color=color)
    axes.set(yticks=[], ylim=(len(variants) - 0.4, -0.6))
    axes.grid(axis="x")
    unit = ", in points" if in_percent(metric) else ""
    better = "left" if find_metric(metric).mode == "min" else "right"
    axes.set_xlabel(f"{metric_name(metric)} less the reference's{unit} ({better} is better)")
    note = (
        "A bar that crosses the line is unclear: this study cannot tell the two apart, which does not make them equal."
    )
    has_bars = any(variant["interval"] for variant in variants)
    return Plot("", _to_svg(axes), note=note if has_bars else "An interval needs at least two seeds.")


def sweep_plot(view: StudyView, variants: list[Judged], metric: str, width: float) -> Plot | None:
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

    axes, legend = _new_axes(width, 3.1), dict(zip(lines, cycle(PALETTE), strict=False))
    for line, by_place in lines.items():
        x = sorted(by_place)
        means = np.array([by_place[place]["scores"][metric] for place in x]) * scale(metric)
        spreads = np.array([by_place[place]["scores_std"].get(metric, 0.0) for place in x]) * scale(metric)
        axes.fill_between(x, means - spreads, means + spreads, color=legend[line], alpha=0.14, linewidth=0)
        axes.plot(x, means, "o-", color=legend[line], linewidth=1.6, markersize=5)
    baseline = _baseline_line(axes, view.best_baseline(view.job.ablation.split, metric), metric)
    _choice_x(axes, names)
    title = f"{metric_heading(metric)} by {one_line(along)}"
    return Plot(title, _to_svg(axes), (legend if across else {}) | baseline)
