"""Each variant's difference from the reference, with its interval and verdict."""

from msdf.analysis.plots import canvas
from msdf.analysis.plots.canvas import GREEN, INK, MUTED, RED, Plot
from msdf.analysis.verdicts import Judged
from msdf.analysis.wording import columns, in_percent, metric_name, number, one_line, scale

COLORS = {"reference": INK, "better": GREEN, "worse": RED, "unclear": MUTED}


def forest_plot(variants: list[Judged], metric: str) -> Plot | None:
    if all(variant["delta"] is None for variant in variants[1:]):
        return None
    names = [one_line(variant["name"], 44) for variant in variants]
    left = 0.3 + canvas.COLUMN_WIDTH * 1.1 * max(map(columns, names))
    axes = canvas.new_axes(canvas.FULL, 0.7 + 0.36 * len(variants), left=left, right=1.6)
    axes.axvline(0, color=INK, linewidth=0.9)
    beside = axes.get_yaxis_transform()
    for row, (name, variant) in enumerate(zip(names, variants, strict=True)):
        color, is_reference = COLORS[variant["verdict"]], row == 0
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
    axes.set_xlabel(
        f"{metric_name(metric)} less the reference's{unit} ({'left' if metric == 'loss' else 'right'} is better)"
    )
    note = (
        "A bar that crosses the line is unclear: this study cannot tell the two apart, which does not make them equal."
    )
    has_bars = any(variant["interval"] for variant in variants)
    return Plot("", canvas.to_svg(axes), note=note if has_bars else "An interval needs at least two seeds.")
