"""Replays search policies over recorded curves, and prints each one's regret and cost.

    python -m benchmarks.search.replay CURVES.jsonl [...] [--replays 100] [--sweep]

A sampled point stands for the nearest recorded configuration that the replay has not yet tried. Two trials run at once.
Costs are in epochs of training; an evaluation of the 1,000 validation rows counts as 0.15 of one, as BERT-tiny's does.
"""

import argparse
import heapq
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from optuna.trial import TrialState

from benchmarks.search.task import EPOCHS, TRIALS
from msdf.search.searcher import KEYS_THAT_MATTER, Policy

WORKERS, EVALUATION_COST = 2, 0.15
EPOCH_ENDS = (33, 66, 100)
SWEEP = [
    Policy(moves=()),
    Policy((), 100, 5, ()),
    Policy((5, 15, 33, 66), 25, 5, ()),
    Policy((15, 33, 66), 25, 10, ()),
    Policy((10, 15, 33, 66), 50, 5, ()),
    Policy((20, 33, 66), 25, 5, ()),
    Policy((10, 15, 33, 66), 25, 5, ()),
    Policy((15, 33, 66), 50, 5, ()),
]


class Table:
    def __init__(self, path: Path) -> None:
        lines = sorted(map(json.loads, path.read_text().splitlines()), key=lambda line: line["index"])
        self.space = {key: optuna.distributions.json_to_distribution(each) for key, each in lines[0]["space"].items()}
        self.params = [line["params"] for line in lines]
        self.places = np.array([self.place(params) for params in self.params])
        self.curves = [dict(zip(map(int, line["percents"]), line["scores"], strict=True)) for line in lines]
        self.finals = np.array([max(curve[end] for end in EPOCH_ENDS) for curve in self.curves])

    def place(self, params: dict) -> list[float]:
        """Each value's place in its range, from 0 to 1."""
        places = []
        for key, within in self.space.items():
            if choices := getattr(within, "choices", None):
                places.append(choices.index(params[key]) / max(len(choices) - 1, 1))
            else:
                low, value, high = (np.log if within.log else np.array)([within.low, params[key], within.high])
                places.append((value - low) / (high - low))
        return places

    def nearest(self, params: dict, tried: list[int]) -> int:
        distances = ((self.places - self.place(params)) ** 2).sum(1)
        distances[tried] = np.inf
        return int(distances.argmin())


@dataclass
class Player:
    sampler: Callable[[int, int], optuna.samplers.BaseSampler]
    pruner: optuna.pruners.BasePruner
    rungs: tuple[int, ...] = ()
    starts_with_recipe: bool = False
    moves: tuple[tuple[str, float], ...] = ()
    stopped_trials_count: bool = False  # Tune tells Optuna that a stopped trial is complete
    budget: float = np.inf


class TuneAsha(optuna.pruners.BasePruner):
    """Ray Tune's ASHAScheduler with its defaults: one rung, at the first epoch, that the best quarter passes."""

    def prune(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> bool:
        others = [each for each in study.get_trials(deepcopy=False) if each.number != trial.number]
        seen = [each.intermediate_values[33] for each in others if 33 in each.intermediate_values]
        return bool(seen) and trial.intermediate_values[33] < np.percentile(seen, 75)


def replay(table: Table, player: Player, seed: int) -> tuple[float, float]:
    """The winner's score, and the cost."""
    study = optuna.create_study(direction="maximize", pruner=player.pruner)
    tried, best, cost = [], 0.0, 0.0
    # Rounded up or down by chance, so that the mean cost is the budget.
    affordable = player.budget / (EPOCHS * (1 + EVALUATION_COST)) + np.random.default_rng(seed).random()

    def run_trial() -> Iterator[float]:
        nonlocal best
        study.sampler = player.sampler(seed, len(tried))
        is_recipe = player.starts_with_recipe and not tried
        params = _sample(study, table.space)
        if 0 < len(tried) <= len(player.moves):
            recipe, (key, factor) = table.params[0], player.moves[len(tried) - 1]
            params |= {held: recipe[held] for held in KEYS_THAT_MATTER} | {key: recipe[key] * factor}
        index = 0 if is_recipe else table.nearest(params, tried)
        tried.append(index)
        study.enqueue_trial(table.params[index])
        trial, curve, before = study.ask(table.space), table.curves[index], 0
        for percent in sorted({*player.rungs, *EPOCH_ENDS}):
            yield EPOCHS * (percent - before) / 100 + EVALUATION_COST
            before = percent
            if percent in player.rungs:
                trial.report(curve[percent], percent)
                if trial.should_prune():
                    if player.stopped_trials_count:
                        best = max(best, curve[percent])
                        study.tell(trial, curve[percent])
                    else:
                        study.tell(trial, state=TrialState.PRUNED)
                    return
        best = max(best, table.finals[index])
        study.tell(trial, table.finals[index])

    workers = [(0.0, worker, iter(())) for worker in range(WORKERS)]
    while workers:
        clock, worker, steps = heapq.heappop(workers)
        if (spent := next(steps, None)) is not None:
            cost += spent
            heapq.heappush(workers, (clock + spent, worker, steps))
        elif len(tried) + 1 <= min(TRIALS, affordable):
            heapq.heappush(workers, (clock, worker, run_trial()))
    return best, cost


def _sample(study: optuna.Study, space: dict) -> dict:
    """What the sampler would try next, asked on a copy: the study itself records the configuration that stands in."""
    copy = optuna.create_study(direction="maximize", sampler=study.sampler)
    copy.add_trials(study.get_trials(deepcopy=False))
    return copy.ask(space).params


def from_policy(policy: Policy) -> Player:
    return Player(policy.sampler, policy.pruner(), policy.rungs, starts_with_recipe=True, moves=policy.moves)


def default_tpe(seed: int, number: int) -> optuna.samplers.BaseSampler:
    return optuna.samplers.TPESampler(seed=seed * TRIALS + number)


def at_random(seed: int, number: int) -> optuna.samplers.BaseSampler:
    return optuna.samplers.RandomSampler(seed * TRIALS + number)


PEERS = {
    "stock peer": Player(default_tpe, TuneAsha(), (33,), stopped_trials_count=True),
    "tuned peer": Player(default_tpe, TuneAsha(), (33,), starts_with_recipe=True, stopped_trials_count=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, nargs="+")
    parser.add_argument("--replays", type=int, default=100)
    parser.add_argument("--sweep", action="store_true", help="also the policies that the default was chosen from")
    arguments = parser.parse_args()
    never = optuna.pruners.NopPruner()
    players = {
        "msdf": from_policy(Policy()),
        "random, at msdf's cost": Player(at_random, never),
        **PEERS,
    }
    if arguments.sweep:
        players |= {str(policy): from_policy(policy) for policy in SWEEP}
    for path in arguments.curves:
        table = Table(path)
        print(f"\n{path.stem}: {len(table.finals)} curves, {table.finals.min():.3f} to {table.finals.max():.3f}")
        print("| policy | winner's score | regret, points | cost, epochs |\n|---|---|---|---|")
        for name, player in players.items():
            with ProcessPoolExecutor() as pool:
                replays = pool.map(partial(replay, table, player), range(arguments.replays), chunksize=10)
                scores, costs = np.array(list(replays)).T
            if name == "msdf":
                players["random, at msdf's cost"].budget = costs.mean()
            regret = f"{100 * (table.finals.max() - scores.mean()):.2f} ± {100 * scores.std() / len(scores) ** 0.5:.2f}"
            print(f"| {name} | {scores.mean():.4f} | {regret} | {costs.mean():.1f} |", flush=True)


if __name__ == "__main__":
    main()
