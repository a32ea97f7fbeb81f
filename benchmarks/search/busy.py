"""When a search's first step starts, and for what share of the time after it the workers train or evaluate.

python -m benchmarks.search.busy LABELLED_FILE
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.search import task
from benchmarks.search.compare import timed


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as notes:
        os.environ["WORK_NOTES"] = notes
        settings = task.write_rows(sys.argv[1], Path(scratch), task.TINY)
        search = [f"model.arch={Path(__file__).with_name('timed_head.py')}:Timed", "search.space=msdf"]
        started = time.time()
        seconds = timed(["-m", "msdf", "tune", *settings, *search, f"search.trials={task.TRIALS}"], Path(scratch))
        workers = [np.loadtxt(path) - started for path in Path(notes).iterdir()]
    first, last = min(map(np.min, workers)), max(map(np.max, workers))
    at_work = sum(np.diff(spans).sum() for spans in workers)
    print(f"the first step began after {first:.1f} s, the last work ended after {last:.1f}, the process {seconds:.1f}")
    print(f"{len(workers)} workers were at work for {at_work / len(workers) / (last - first):.1%} of the time between,")
    print(f"and {at_work / sum(map(np.ptp, workers)):.1%} of the time from each one's own first step to its last")


if __name__ == "__main__":
    main()
