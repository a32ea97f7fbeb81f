"""Asking Optuna about trials that its record does not hold together: one variant's, or an earlier study's."""

from collections.abc import Mapping

import optuna
from optuna.trial import FrozenTrial, TrialState

from msdf.config.base import Settings
from msdf.search.space import Space, clamp, suggest


def past_trial(space: Space, params: Settings, value: float | None, rungs: Mapping[int, float] = {}) -> FrozenTrial:
    """At the nearest point of the space. One without a value was pruned."""
    nearest, distributions = space.nearest(params)
    return optuna.trial.create_trial(
        state=TrialState.PRUNED if value is None else TrialState.COMPLETE,
        value=value,
        params=nearest,
        distributions=distributions,
        intermediate_values=dict(rungs),
    )


def draw_untried(space: Space, study: optuna.Study, tried: list[Settings], seed: int) -> Settings:
    """The sampler's choice or, if that has been tried, a random point that has not. There must be one."""
    chance = optuna.samplers.RandomSampler((seed + len(tried)) % 2**32)
    while (params := _draw_on_grid(space, study.ask())) in tried:
        study = optuna.create_study(sampler=chance)
    return params


def _draw_on_grid(space: Space, handle: optuna.Trial) -> Settings:
    return space.draw(lambda key, within: clamp(suggest(handle, key, within), within))
