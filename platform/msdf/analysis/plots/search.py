"""A search's trials: over time, against each parameter, and against their cost."""

import numpy as np

from msdf.analysis.outcome import ranked, value_of
from msdf.analysis.parameters import Parameter, choices, is_number
from msdf.analysis.plots import canvas
from msdf.analysis.plots.canvas import BLUE, FAINT, INK, ORANGE, Plot
from msdf.analysis.wording import count, metric_heading, one_line, scale, setting
from msdf.search.view import Trial

MOST_NAMED = 6


def progress_plot(trials: list[Trial], best: Trial, metric: str, floor: float | None) -> Plot:
    clock = running_seconds(trials)
    unit, seconds = ("minutes", 60) if max(clock.values()) > 180 else ("seconds", 1)
    scored = sorted(ranked(trials, metric), key=lambda trial: clock[trial.number])
    x, y = [clock[trial.number] / seconds for trial in scored], _heights(scored, metric)
    record = (np.minimum if metric == "loss" else np.maximum).accumulate(y)
    axes = canvas.new_axes(canvas.HALF)
    canvas.dots(axes, x, y, BLUE)
    axes.step([*x, max(clock.values()) / seconds], [*record, record[-1]], where="post", color=INK, linewidth=1.3)
    canvas.mark_best(axes, clock[best.number] / seconds, _heights([best], metric)[0])
    axes.set_xlim(left=0)
    axes.set_xlabel(f"{unit} of searching")
    legend = {"best so far": INK, f"trial {best.number}": ORANGE} | canvas.floor_line(axes, floor, metric)
    return Plot(f"{metric_heading(metric)} over time", canvas.to_svg(axes), legend)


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
    axes = canvas.new_axes(canvas.THIRD, 2.2, bottom=0.3)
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
    canvas.dots(axes, [places[trial.number] for trial in scored], _heights(scored, metric), BLUE)
    if best.number in places:
        canvas.mark_best(axes, places[best.number], _heights([best], metric)[0])
    if pruned := [places[trial.number] for trial in placed if trial.state == "pruned"]:
        style = {"marker": "|", "markersize": 7, "markeredgewidth": 1, "transform": axes.get_xaxis_transform()}
        canvas.dots(axes, pruned, [0.035] * len(pruned), canvas.MUTED, **style)
    axes.margins(y=0.12)
    if not scored:
        axes.set_yticks([])
    if names:
        canvas.choice_x(axes, names)
    elif parameter.logarithmic:
        canvas.log_x(axes)
    unplaced = [value for value in parameter.values if not names and not is_number(value)]
    note = f"Not shown: {count(len(unplaced), 'trial')} with {' or '.join(choices(unplaced))}." if unplaced else ""
    return Plot(one_line(parameter.key), canvas.to_svg(axes), note=note)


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
    axes = canvas.new_axes(canvas.HALF)
    canvas.dots(axes, costs, _heights(timed, metric), FAINT, alpha=0.8)
    axes.step(_costs(front), _heights(front, metric), "o-", where="post", color=BLUE, linewidth=1.3, markersize=5)
    if best.inference_ms:
        canvas.mark_best(axes, best.inference_ms, _heights([best], metric)[0])
    if max(costs) > 10 * min(costs):
        canvas.log_x(axes)
    axes.set_xlabel("inference, ms per row")
    named = [str(trial.number) for trial in front[-MOST_NAMED:]]
    note = f"Trials on the front, from cheapest to best: {'… ' * (len(front) > len(named))}{', '.join(named)}."
    legend = {"Pareto front": BLUE, "beaten on both": FAINT, f"trial {best.number}": ORANGE}
    return Plot(f"{metric_heading(metric)} against cost", canvas.to_svg(axes), legend, note)


def _heights(trials: list[Trial], metric: str) -> list[float]:
    return [(trial.validation or {})[metric] * scale(metric) for trial in trials]


def _costs(trials: list[Trial]) -> list[float]:
    return [trial.inference_ms or 0.0 for trial in trials]
