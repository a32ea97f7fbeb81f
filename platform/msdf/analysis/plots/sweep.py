"""A score along a swept key, with a line for each value of a second key."""

from itertools import cycle

import numpy as np

from msdf.analysis.parameters import choices, is_number
from msdf.analysis.plots import canvas
from msdf.analysis.plots.canvas import Plot
from msdf.analysis.verdicts import Judged
from msdf.analysis.wording import metric_heading, one_line, scale, setting
from msdf.search.view import StudyView


def sweep_plot(view: StudyView, variants: list[Judged], metric: str, width: float) -> Plot | None:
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

    axes, legend = canvas.new_axes(width, 3.1), dict(zip(lines, cycle(canvas.PALETTE), strict=False))
    for line, by_place in lines.items():
        x = sorted(by_place)
        means = np.array([by_place[place]["scores"][metric] for place in x]) * scale(metric)
        spreads = np.array([by_place[place]["scores_std"].get(metric, 0.0) for place in x]) * scale(metric)
        axes.fill_between(x, means - spreads, means + spreads, color=legend[line], alpha=0.14, linewidth=0)
        axes.plot(x, means, "o-", color=legend[line], linewidth=1.6, markersize=5)
    floor = canvas.floor_line(axes, view.floor.get(view.job.ablation.split, {}).get(metric), metric)
    canvas.choice_x(axes, names)
    title = f"{metric_heading(metric)} by {one_line(along)}"
    return Plot(title, canvas.to_svg(axes), (legend if across else {}) | floor)
