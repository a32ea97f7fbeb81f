"""How a search samples and prunes."""

from dataclasses import dataclass

import numpy as np
import optuna


@dataclass(frozen=True)
class Policy:
    probes: tuple[int, ...] = (15, 33, 66)  # percents of a trial's steps; sooner, slow starters look like losers
    kept_percent: float = 25  # a trial goes on while it is among this best part of the complete ones
    random_trials: int = 5

    def sampler(self, seed: int, number: int) -> optuna.samplers.BaseSampler:
        """Seeded for each trial, so that a resumed study does not draw its first points again."""
        state = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        return optuna.samplers.TPESampler(
            n_startup_trials=self.random_trials, multivariate=True, group=True, seed=state
        )

    def pruner(self) -> optuna.pruners.BasePruner:
        return optuna.pruners.PercentilePruner(self.kept_percent, n_startup_trials=1)
