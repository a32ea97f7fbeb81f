"""An ablation's forest plot, as places across a row. The page lays it out, so that names wrap at any width."""

from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from msdf.analysis.verdicts import Judged
from msdf.analysis.wording import MINUS, in_percent, metric_name, number, one_line, scale, verdict_words
from msdf.tasks.task import find_metric

_MARGIN = 0.08  # of the range on each side, which leaves room for the ticks' labels


@dataclass(frozen=True)
class Row:
    name: str
    verdict: str
    outcome: str
    dot: float | None  # as all places, in percent of the width
    bar: list[float]  # its two ends, if it has an interval


@dataclass(frozen=True)
class Forest:
    rows: list[Row]
    zero: float
    ticks: dict[str, float]
    axis: str


def forest_plot(variants: list[Judged], metric: str) -> Forest | None:
    """Each variant's difference from the reference, with its interval and verdict."""
    if all(variant["delta"] is None for variant in variants[1:]):
        return None
    ends = [0.0, *(end for variant in variants for end in variant["interval"] or [variant["delta"] or 0.0])]
    low, high = (min(ends), max(ends)) if any(ends) else (-0.01, 0.01)

    def place(value: float) -> float:
        return round(100 * ((value - low) / (high - low) + _MARGIN) / (1 + 2 * _MARGIN), 2)

    def row(variant: Judged) -> Row:
        name, verdict, delta = one_line(variant["name"]), variant["verdict"], variant["delta"]
        if delta is None:
            return Row(name, verdict, "no result", None, [])
        outcome = (
            verdict if verdict == "reference" else f"{number(metric, delta, signed=True)} {verdict_words(variant)}"
        )
        return Row(name, verdict, outcome, place(delta), [place(end) for end in variant["interval"] or ()])

    values = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low * scale(metric), high * scale(metric))
    ticks = {f"{round(value, 9):zg}".replace("-", MINUS): place(value / scale(metric)) for value in values}
    unit = ", in points" if in_percent(metric) else ""
    better = "left" if find_metric(metric).mode == "min" else "right"
    return Forest(
        list(map(row, variants)),
        place(0),
        {label: at for label, at in ticks.items() if 5 < at < 95},
        f"{metric_name(metric)} less the reference's{unit} ({better} is better)",
    )
