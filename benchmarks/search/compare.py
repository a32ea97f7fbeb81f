"""Whole-process time of msdf and its peers on one task, one after another on the same cores.

python -m benchmarks.search.compare LABELLED_FILE [--encoder NAME] [--work search list] [--peers stock tuned]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.search import task
from msdf.search.folder import StudyFolder
from msdf.search.storage import read_trials


def timed(command: list[str], folder: Path) -> float:
    started = time.time()
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[2])}  # for the peer's workers too
    finished = subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stdout[-3000:] + finished.stderr[-3000:])
    return time.time() - started


def ours(folder: Path, settings: list[str], work: str) -> tuple[float, dict]:
    out, listed = folder / f"msdf-{work}", json.loads((folder / "task.json").read_text())["list"]
    command = ["tune", f"search.trials={task.TRIALS}"]
    if work == "list":
        command = ["ablate", "ablation.seeds=1", f"ablation.plan={json.dumps(dict(enumerate(listed)))}"]
    started, seconds = time.time(), timed(["-m", "msdf", *command, *settings, f"out={out}"], folder)
    trials = read_trials(StudyFolder(out).record)
    spans = np.array([(trial.curve[-1]["time"] - trial.seconds, trial.curve[-1]["time"]) for trial in trials]) - started
    print(
        f"  msdf's first trial began after {spans.min():.0f} s; it exited {seconds - spans.max():.0f} s after the last"
    )
    best = max(trial.validation["accuracy"] for trial in trials if trial.validation)
    return seconds, {"best": best, "epochs": sum(trial.curve[-1]["epoch"] for trial in trials)}


def peer(folder: Path, name: str, work: str) -> tuple[float, dict]:
    seconds = timed(["-m", "benchmarks.search.peer", str(folder), name, work], folder)
    return seconds, json.loads((folder / f"{name}-{work}.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--encoder", default=task.TINY)
    parser.add_argument("--rows", type=int, default=2000, help="training rows; validation has half as many")
    parser.add_argument("--work", nargs="+", default=["search", "list"])
    parser.add_argument("--peers", nargs="*", default=["tuned", "stock"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = task.write_rows(arguments.file, folder, arguments.encoder, arguments.rows, arguments.rows // 2)
        task.write_task(task.plan_search(settings), folder)
        for work in arguments.work:
            for name in ["msdf", *arguments.peers]:
                if name == "msdf":
                    seconds, result = ours(folder, settings, work)
                    our_seconds = seconds
                else:
                    seconds, result = peer(folder, name, work)
                scores = f"{result['epochs']:.0f} epochs, best validation accuracy {result['best']:.3f}"
                print(f"{work}, {name}: {seconds:.0f} s ({seconds / our_seconds:.2f}x msdf's), {scores}", flush=True)


if __name__ == "__main__":
    main()
