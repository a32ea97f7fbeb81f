"""What all figures share: the style, fixed margins in place of a layout pass, and the conversion to SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from msdf.analysis.floor import FLOOR_SHORT_NAME
from msdf.analysis.wording import columns, one_line, scale, setting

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


def new_axes(width: float, height: float = 2.7, left: float = 0.55, right: float = 0.15, bottom: float = 0.5) -> Axes:
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.1) / height))
    # Ticks are most of the cost of drawing, so there are few.
    axes.xaxis.set_major_locator(MaxNLocator(round(width) + 1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def to_svg(axes: Axes) -> Markup:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.savefig(
        text, format="svg", dpi=200, transparent=True, metadata=dict.fromkeys(("Date", "Format", "Type", "Creator"))
    )
    width, height = figure.get_size_inches() * 72
    body = text.getvalue().split("<svg", 1)[1].split(">", 1)[1]
    return Markup(f'<svg viewBox="0 0 {width:g} {height:g}">{body}')  # matplotlib has escaped the text in it


def dots(axes: Axes, x: Sequence[float], y: Sequence[float], color: str, **style: Any) -> None:
    """A scatter. A crowded one is embedded as a picture, which keeps the page small."""
    crowded = len(x) > MOST_VECTOR_DOTS
    style = {"marker": "o", "markersize": 2.5 if crowded else 5, "alpha": 0.4 if crowded else 0.65} | style
    axes.plot(x, y, linestyle="none", color=color, rasterized=crowded, **style)


def mark_best(axes: Axes, x: float, y: float) -> None:
    dots(axes, [x], [y], ORANGE, markersize=8.5, alpha=1, markeredgecolor="white", markeredgewidth=1, zorder=5)


def floor_line(axes: Axes, floor: float | None, metric: str) -> dict[str, str]:
    """Draw the floor if it is known, and return its entry for the legend."""
    if floor is None:
        return {}
    axes.axhline(floor * scale(metric), color=MUTED, linestyle=(0, (4, 3)), linewidth=1)
    return {f"{FLOOR_SHORT_NAME} (dashed)": MUTED}


def log_x(axes: Axes) -> None:
    """A logarithmic x axis with plain labels. Call it after plotting."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = (1,) if high / low > 200 else (1, 3) if high / low > 20 else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=7) if high / low > 5 else MaxNLocator(4))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: setting(float(value))))


def choice_x(axes: Axes, names: list[str]) -> None:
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
