"""The fixed cost of a later trial in a real search.

    python benchmarks/trial_cost.py data.train=FILE model.encoder=NAME [KEY=VALUE ...]

Each trial trains one step and evaluates a few rows on a single worker, so the time from one trial's start to the next
is an upper bound on everything else: sampling, scheduling, a fresh model, the record and the mirror.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import msdf
from msdf.search.folder import StudyFolder
from msdf.search.storage import read_trials

SETTINGS = ["data.max_rows=32", "data.validation_share=0.002", "train.epochs=1", "search.trials=30"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out, started = Path(scratch, "study"), time.time()
        msdf.tune(
            *SETTINGS, "search.prune=false", "resources.concurrent_trials=1", f"out={out}", *sys.argv[1:], quiet=True
        )
        trials = read_trials(StudyFolder(out).record)
    gaps = np.diff([trial.started for trial in trials[1:]])
    print(f"first trial's step done {trials[0].curve[0]['time'] - started:.1f} s after the call")
    print(f"a later trial: median {np.median(gaps):.3f} s, mean {gaps.mean():.3f} s, worst {gaps.max():.3f} s")


if __name__ == "__main__":
    main()
