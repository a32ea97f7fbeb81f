"""How often verdicts are wrong, and how often they find a real gap, by seeded simulation.

    python benchmarks/verdicts.py [--studies N] [--row-studies N]

Each simulated study draws its rows and its seeds afresh. 6% of the rows are contested: there each variant is right
or wrong by its own coin, on every seed alike, so two variants disagree on 3% of all rows. A true gap biases one
variant's coin. A seed moves a run's accuracy by a normal amount, by flipping that share of the other rows.
"""

import argparse
from dataclasses import dataclass
from itertools import product

import numpy as np

from msdf.analysis.seed_noise import dunnett, seed_margins
from msdf.analysis.verdicts import IMAGINED_ROWS, compare, direction
from msdf.search.view import fold_overlap
from msdf.tasks.baseline import out_of_fold
from msdf.tasks.classification import Classification
from msdf.tasks.influence import measure
from msdf.tasks.intervals import row_variance

ROWS, CLASSES, CONTESTED, RIGHT_ELSEWHERE = 7_600, 4, 0.06, 0.92
# Which variants' seed noise is multiplied, and by what. The reference is the first.
UNEQUAL = {
    **{f"one variant {factor}x": [(lambda count: -1, factor)] for factor in (3, 10)},
    "half of them 3x": [(lambda count: slice((count + 1) // 2, None), 3)],
    "the reference 3x": [(lambda count: 0, 3)],
    "the reference 0.2x": [(lambda count: 0, 0.2)],
}
COLLAPSE, COLLAPSING = 30, {"1 run in 20 collapses": 0.05, "1 run in 5 collapses": 0.2}  # by that many points
TROUBLES = [*UNEQUAL, *COLLAPSING]


@dataclass(frozen=True)
class Case:
    seeds: int
    noise: float  # the standard deviation of one run's accuracy over seeds, in points
    comparisons: int
    gap: float = 0.0  # the true lead of the first variant over the reference, in points
    trouble: str = "none"  # one of TROUBLES

    @property
    def coins(self) -> np.ndarray:
        """Each variant's chance of being right on a contested row. The reference's is a half."""
        return np.array([0.5 + self.gap / 100 / CONTESTED, *[0.5] * (self.comparisons - 1)])

    def flips(self, random: np.random.Generator, *shape: int) -> np.ndarray:
        """The rows that each run gains or loses by its seed: by variant, the reference first, and by seed."""
        count, size = 1 + self.comparisons, (*shape, 1 + self.comparisons, self.seeds)
        noises = np.ones(count)
        for variants, factor in UNEQUAL.get(self.trouble, ()):
            noises[variants(count)] = factor
        points = random.normal(0, self.noise * noises[:, None], size)
        points -= COLLAPSE * (random.random(size) < COLLAPSING.get(self.trouble, 0))
        return np.rint(points / 100 * ROWS)

    def rate(self, directions: np.ndarray) -> float:
        """The share of studies that found the gap or, if there is none, that made any claim."""
        return float(np.mean(directions[:, 0] > 0 if self.gap else directions.any(1)))


SEEDS, NOISES, COMPARISONS = (2, 3, 5, 10), (0.3, 1.0), (1, 4, 10)
NULL_CASES = [Case(*values) for values in product(SEEDS, NOISES, COMPARISONS)]
TROUBLED_CASES = [
    Case(*values, trouble=trouble) for trouble in TROUBLES for values in product(SEEDS, NOISES, COMPARISONS)
]
POWER_CASES = [Case(5, 0.3, 4, gap=2.0), Case(5, 0.3, 4, gap=1.0), Case(3, 0.3, 4, gap=1.0)]
ROW_CASES = [Case(3, 1.0, 1), Case(5, 0.3, 4), *POWER_CASES]


def from_counts(case: Case, studies: int, seed: int = 0) -> float:
    """Accuracy needs only the counts of rows won and lost, so all studies are drawn and judged at once."""
    random = np.random.default_rng(seed)
    contested = random.binomial(ROWS, CONTESTED, (studies, 1))
    reference_right = random.binomial(contested, 0.5)
    won, lost = (
        random.binomial(contested - reference_right, case.coins),
        random.binomial(reference_right, 1 - case.coins),
    )
    flips = case.flips(random, studies)
    scores = (np.pad(won - lost, ((0, 0), (1, 0)))[..., None] + flips) / ROWS
    deltas = (scores[:, 1:] - scores[:, :1]).mean(-1)
    flipped = np.abs(flips).sum(-1) / case.seeds**2  # a row that one seed flips moves the mean over seeds by 1/seeds
    row_squares = won + lost + flipped[:, 1:] + flipped[:, :1] - ROWS * deltas**2
    from_rows = dunnett(case.comparisons) * row_variance(np.maximum(row_squares, 0) + IMAGINED_ROWS, ROWS) ** 0.5
    return case.rate(direction(deltas, np.hypot(seed_margins(scores, case.comparisons), from_rows)))


def from_rows(case: Case, studies: int, metric: str, seed: int = 0) -> float:
    """The same studies with a prediction for every row, measured and compared as an ablation's are."""
    random = np.random.default_rng(seed)
    return case.rate(np.array([_study(case, metric, random) for _ in range(studies)]))


def _study(case: Case, metric: str, random: np.random.Generator) -> list[int]:
    labels = random.integers(CLASSES, size=ROWS)
    wrong_answers = (labels + random.integers(1, CLASSES, ROWS)) % CLASSES
    contested, right = random.random(ROWS) < CONTESTED, random.random(ROWS) < RIGHT_ELSEWHERE
    to_gain, to_lose = np.flatnonzero(~contested & ~right), np.flatnonzero(~contested & right)
    coins = [0.5, *case.coins]
    variants = []
    for coin, flips in zip(coins, case.flips(random).astype(int), strict=False):
        right[contested] = random.random(contested.sum()) < coin
        runs = {}
        for seed, flip in enumerate(flips):
            in_run = right.copy()
            in_run[random.choice(to_gain if flip > 0 else to_lose, abs(flip), replace=False)] = flip > 0
            runs[seed] = measure(labels, np.eye(CLASSES).take(np.where(in_run, labels, wrong_answers), 0), metric)
        variants.append(runs)
    reference, *others = variants
    judged = others[:1] if case.gap else others
    besides = ([each for each in others if each is not runs] for runs in judged)
    verdicts = (compare(reference, runs, metric, case.comparisons, next(besides)).verdict for runs in judged)
    return [{"better": 1, "unclear": 0, "worse": -1}[verdict] for verdict in verdicts]


def with_folds(rows: int, folds: int, studies: int, corrected: bool = True, seed: int = 0) -> float:
    """False claims between two real learners that are equally good: the nearest class mean, on different features."""
    random, task, claims = np.random.default_rng(seed), Classification(["a", "b"]), 0
    fold_of, labels = np.arange(rows) // 2 % folds, np.arange(rows) % 2
    overlap = fold_overlap(folds) if corrected else 1.0
    for _ in range(studies):
        sides = []
        for features in random.normal(0.12 * labels[:, None], 1, (2, rows, 50)):

            def predict(rest: np.ndarray, held: np.ndarray, features: np.ndarray = features) -> np.ndarray:
                means = np.stack([features[rest][labels[rest] == label].mean(0) for label in (0, 1)])
                return np.eye(2)[np.square(features[held, None] - means).sum(2).argmin(1)]

            sides.append(dict.fromkeys(range(3), task.measure(labels, out_of_fold(fold_of, predict), "accuracy")))
        claims += compare(*sides, "accuracy", 1, overlap=overlap).verdict != "unclear"
    return claims / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=100_000, help="per case, drawn from counts")
    parser.add_argument("--row-studies", type=int, default=1_000, help="per case, drawn row by row")
    options = parser.parse_args()

    print(f"Studies that make any claim when no variant differs ({options.studies:,} for each cell)\n")
    print("| seeds | seed noise | 1 comparison | 4 comparisons | 10 comparisons |\n|--:|--:|--:|--:|--:|")
    for seeds, noise in product(SEEDS, NOISES):
        rates = (from_counts(Case(seeds, noise, comparisons), options.studies) for comparisons in COMPARISONS)
        print(f"| {seeds} | {noise} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")

    print("\nThe same with unequal noise or collapsing runs: the worst of those noises and comparisons\n")
    print(f"| trouble | {' | '.join(f'{seeds} seeds' for seeds in SEEDS)} | 1 point found |\n|---{'|--:' * 5}|")
    for trouble in TROUBLES:
        cases = [[case for case in TROUBLED_CASES if (case.trouble, case.seeds) == (trouble, n)] for n in SEEDS]
        rates = [max(from_counts(case, options.studies // 5) for case in each) for each in cases]
        rates.append(from_counts(Case(5, 0.3, 4, 1.0, trouble), options.studies // 5))
        print(f"| {trouble} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")

    print(
        "\nFalse claims in cross-validation\n\n| rows | folds | as if rows were independent | msdf |\n|--:|--:|--:|--:|"
    )
    for rows, folds in product((200, 1000), (2, 5, 10)):
        rates = (with_folds(rows, folds, options.row_studies, corrected) for corrected in (False, True))
        print(f"| {rows} | {folds} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")

    print(f"\nFalse claims and found gaps, from counts and from rows ({options.row_studies:,} for each cell)\n")
    print("| seeds | seed noise | comparisons | true gap | accuracy, counts | accuracy, rows | macro F1, rows |")
    print("|--:" * 7 + "|")
    for case in ROW_CASES:
        rates = [from_counts(case, options.studies)]
        rates += [from_rows(case, options.row_studies, metric) for metric in ("accuracy", "macro_f1")]
        cells = [case.seeds, case.noise, case.comparisons, case.gap or "none", *(f"{rate:.1%}" for rate in rates)]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
