"""A cold search on new rows, beside one of a third of the trials that starts from a search on other rows.

python -m benchmarks.search.start_from LABELLED_FILE [--rows 600] [--trials 12] [--seeds 3] [KEY=VALUE ...]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

import msdf
from benchmarks.figures import parse
from benchmarks.search.task import TINY, write_split
from msdf.config.schema import DataConfig
from msdf.data.corpus import load_corpus

VALIDATION, TEST = 500, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("settings", nargs="*")
    for name, default in {"rows": 600, "trials": 12, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, figures = parse(parser, "start_from")
    corpus = load_corpus(DataConfig(train=arguments.file, test_share=0, folds=2), 0)
    source = replace(corpus.train, labels=np.array(corpus.labels)[corpus.train.labels])
    sizes = {"train": arguments.rows, "validation": VALIDATION, "test": TEST}
    order, scores = np.random.default_rng(0).permutation(len(source)), {}
    with tempfile.TemporaryDirectory() as name:
        scratch, start = Path(name), 0
        for age in ("old", "new"):
            (scratch / age).mkdir()
            for split, size in sizes.items():
                write_split(source, order[start : (start := start + size)], scratch / age / f"{split}.csv")

        def search(age: str, out: str, *more: str) -> dict:
            # The winner alone, so that only the choice of trials differs.
            job = [f"data.train={scratch / age}", f"model.encoder={TINY}", "search.metric=accuracy", "search.average=0"]
            return msdf.tune(*job, "search.refit=false", *arguments.settings, *more, out=scratch / out, quiet=True)[
                "best"
            ]

        search("old", "earlier", f"search.trials={arguments.trials}")
        third = f"search.trials={arguments.trials // 3}"
        players = {"cold": [f"search.trials={arguments.trials}"], "cold, a third": [third]}
        players["start_from, a third"] = [third, f"search.start_from={scratch / 'earlier'}"]
        for seed in range(1, arguments.seeds + 1):
            for player, settings in players.items():
                best = search("new", f"{player}-{seed}", f"seed={seed}", *settings)
                found = {split: best[split]["accuracy"] for split in ("validation", "test")}
                scores.setdefault(player, []).append(found)
                figures.add(player, seed=seed, **found)
    for player, runs in scores.items():
        figures.add(player, **{split: fmean(run[split] for run in runs) for split in runs[0]})


if __name__ == "__main__":
    main()
