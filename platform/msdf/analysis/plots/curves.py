"""What happened during training: loss, validation score and the signals that a head reports."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msdf.analysis.plots import canvas
from msdf.analysis.plots.canvas import Plot
from msdf.analysis.wording import metric_heading, one_line, scale
from msdf.models.heads.options import SIGNAL_CURVES, Curve
from msdf.search.view import Trial

MOST_SIGNALS = 4

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Bundle:
    """Trials that share a colour and an entry in the legend. Later bundles are drawn on top."""

    name: str
    color: str
    trials: list[Trial]
    width: float = 1.0


def curve_plots(bundles: list[Bundle], metric: str) -> list[Plot]:
    points = [point for bundle in bundles for trial in bundle.trials for point in trial.curve]
    plots = [
        _plot(bundles, "Training loss", lambda trial: _series(trial, "train_loss")),
        _plot(
            bundles,
            f"{metric_heading(metric)} on validation",
            lambda trial: [(epoch, value * scale(metric)) for epoch, value in _series(trial, "validation", metric)],
        ),
        _plot(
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

    return _plot(bundles, curve.title, path, curve.note)


def _series(trial: Trial, key: str, inner: str | None = None) -> Points:
    points = []
    for point in trial.curve:
        value: Any = point.get(key) if inner is None else (point.get(key) or {}).get(inner)
        if value is not None and math.isfinite(value):
            points.append((point["epoch"], value))
    return points


def _plot(bundles: list[Bundle], title: str, read: Callable[[Trial], Points], note: str = "") -> Plot | None:
    drawn = [(bundle, lines) for bundle in bundles if (lines := [line for t in bundle.trials if (line := read(t))])]
    if not drawn:
        return None
    axes = canvas.new_axes(canvas.HALF, 2.4, left=0.65)
    for bundle, lines in drawn:
        # A bundle is one artist: gaps part its lines, and a dot ends each, so that a single point shows too.
        x, y = zip(*(point for line in lines for point in (*line, (math.nan, math.nan))), strict=True)
        ends = [index - 1 for index, epoch in enumerate(x) if math.isnan(epoch)]
        size = 2.5 + 1.5 * bundle.width
        axes.plot(x, y, "o-", color=bundle.color, linewidth=bundle.width, markevery=ends, markersize=size, alpha=0.85)
    axes.set_xlim(0, 1.04 * max(line[-1][0] for _, lines in drawn for line in lines) or 1)
    axes.set_xlabel("epoch")
    legend = {bundle.name: bundle.color for bundle, _ in drawn} if len(bundles) > 1 else {}
    return Plot(title, canvas.to_svg(axes), legend, note)
