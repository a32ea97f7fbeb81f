"""How often the 95% intervals hold the true score, and how wide they are, by seeded simulation.

    python -m benchmarks.intervals [rare] [many] [few] [widths] [--cases N] [--samples N] [--seed N]

The first three are families of hard cases, drawn at random from benchmarks/populations.py. The worst of many noisy
rates looks worse than it is, so the three worst cases of each cell are measured again on five times as many fresh
test sets, and the worst of those is printed. Verdicts get no seed noise, which leaves their row term on its own.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks.populations import Case, Population, random_case
from msdf.analysis.verdicts import compare
from msdf.tasks.classification import Classification
from msdf.tasks.influence import measure

TASK = Classification([])  # intervals count the classes in the predictions
METRICS = tuple(TASK.metrics)
FAMILIES = ("rare", "many", "few")
SMS_SPAM = Case(2, 201, 0.995, rare_recall=0.8, rare_rows=6, stratified=True)
WIDTH_CASES = {
    "4 classes, 7,600 rows": Case(4, 7_600, 0.9, stratified=True, mistakes="bayes"),
    "77 classes, 3,080 rows": Case(77, 3_080, 0.9, stratified=True, mistakes="bayes"),
    "77 classes, 200 rows": Case(77, 200, 0.9, mistakes="bayes"),
    "6 rare rows in 201": SMS_SPAM,
}


class Simulation:
    """One population with three models. Each method gives a rate over fresh test sets."""

    def __init__(self, case: Case, seed: int = 0) -> None:
        self.population = population = Population(case, np.random.default_rng(seed))
        self.model = population.model()
        self.twin, self.rival = population.twin(self.model, 1.0 if seed % 2 else 0.3), population.rival(self.model)
        self.truth, self.rival_truth = population.truth(self.model), population.truth(self.rival)

    def intervals(self, metric: str, samples: int) -> np.ndarray:
        draws = (self.population.draw() for _ in range(samples))
        return np.array([TASK.interval(self.population.labels[rows], self.model[rows], metric) for rows in draws]).T

    def score_held(self, metric: str, samples: int) -> float:
        low, high = self.intervals(metric, samples)
        return float(np.mean((low <= self.truth[metric]) & (self.truth[metric] <= high)))

    def no_false_claim(self, metric: str, samples: int) -> float:
        return self._holds(self.twin, 0.0, metric, samples)

    def difference_held(self, metric: str, samples: int) -> float:
        return self._holds(self.rival, self.rival_truth[metric] - self.truth[metric], metric, samples)

    def _holds(self, other: np.ndarray, difference: float, metric: str, samples: int) -> float:
        held = 0
        for _ in range(samples):
            rows = self.population.draw()
            runs = (measure(self.population.labels[rows], model[rows], metric) for model in (self.model, other))
            result = compare(*({0: run, 1: run} for run in runs), metric, 1)
            held += abs(result.delta - difference) <= result.margin
        return held / samples


RATES = Simulation.score_held, Simulation.no_false_claim, Simulation.difference_held


def print_coverage(family: str, cases: int, samples: int, seed: int) -> None:
    random = np.random.default_rng([seed, FAMILIES.index(family)])
    makers = [partial(Simulation, random_case(family, random), int(random.integers(2**31))) for _ in range(cases)]
    simulations = (make() for make in makers)  # one at a time: the pools are large
    rates = np.array([[[rate(one, metric, samples) for rate in RATES] for metric in METRICS] for one in simulations])
    suspects, worst = rates.argsort(0)[:3], np.ones(rates.shape[1:])
    for index in np.unique(suspects):
        again = makers[index]()
        again.population.random = random
        for row, column in np.argwhere((suspects == index).any(0)):
            worst[row, column] = min(worst[row, column], RATES[column](again, METRICS[row], 5 * samples))

    print(f"\n{family}: the mean and the worst of {cases} cases, with {samples:,} test sets each\n")
    print("| metric | score held | false claims | difference held |\n|---|--:|--:|--:|")
    for metric, mean, least in zip(METRICS, rates.mean(0), worst, strict=True):
        cells = (mean[0], least[0]), (1 - mean[1], 1 - least[1]), (mean[2], least[2])
        print(f"| {metric} | {' | '.join(f'{first:.1%}, {second:.1%}' for first, second in cells)} |")


def print_widths(samples: int, seed: int) -> None:
    simulations = [Simulation(case, seed) for case in WIDTH_CASES.values()]
    print(f"\nThe mean width, and how often the score is held, over {samples:,} test sets\n")
    print(f"| metric | {' | '.join(WIDTH_CASES)} |\n|---{'|--:' * len(WIDTH_CASES)}|")
    for metric in METRICS:
        cells = []
        for one in simulations:
            (low, high), truth = one.intervals(metric, samples), one.truth[metric]
            cells.append(f"{np.mean(high - low):#.3g}, {np.mean((low <= truth) & (truth <= high)):.1%}")
        print(f"| {metric} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=[*FAMILIES, "widths"])
    parser.add_argument("--cases", type=int, default=30, help="per family")
    parser.add_argument("--samples", type=int, default=200, help="test sets per case")
    parser.add_argument("--seed", type=int, default=200)
    options = parser.parse_args()
    if unknown := set(options.tables) - {*FAMILIES, "widths"}:
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    for table in options.tables:
        if table == "widths":
            print_widths(5 * options.samples, options.seed)
        else:
            print_coverage(table, options.cases, options.samples, options.seed)


if __name__ == "__main__":
    main()
