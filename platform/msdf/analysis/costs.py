"""Whether trials really differ in what they cost to serve, and which are worth their cost."""

from msdf.search.view import Trial

# One model's time for a row varies by up to a third between trials, with its neighbours and its machine.
CLEARLY_SLOWER = 1.5
_SHAPE = ("model.arch", "model.encoder", "model.layers", "model.branches", "train.max_length", "train.precision")


def costs_differ(trials: list[Trial]) -> bool:
    """Times count only if the models differ in a way that could change them."""
    timed = [trial for trial in trials if trial.inference_ms]
    shapes = {(trial.parameters, *map(trial.settings.get, _SHAPE)) for trial in timed}
    return len(shapes) > 1 and max(map(cost, timed)) >= CLEARLY_SLOWER * min(map(cost, timed))


def cost(trial: Trial) -> float:
    return trial.inference_ms or 0.0


def pareto_front(trials: list[Trial], metric: str) -> list[Trial]:
    """The best trial, and before it each that is the best of those clearly cheaper than the next."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (-trial.merit(metric), cost(trial))):
        if not front or CLEARLY_SLOWER * cost(trial) <= cost(front[0]):
            front.insert(0, trial)
    return front
