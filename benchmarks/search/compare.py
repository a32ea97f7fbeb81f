"""Whole-process time of msdf and its peers on one task, one after another on the same cores.

python -m benchmarks.search.compare LABELLED_FILE [--encoder NAME] [--work search list ablation] [--peers stock tuned]

On a GPU, the tuned peers run four trials at once, and `compiled` is `tuned` with its layers compiled.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from benchmarks.figures import parse
from benchmarks.gpu.cases import DEVICE, card
from benchmarks.search import task
from benchmarks.search.widen import widen
from msdf.search.folder import StudyFolder
from msdf.search.storage import read_trials


def timed(command: list[str], folder: Path) -> float:
    """Leaves what the command printed in the folder, as `printed`."""
    started = time.time()
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]  # for the peer's workers too
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    finished = subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stdout[-3000:] + finished.stderr[-3000:])
    (folder / "printed").write_text(finished.stdout)
    return time.time() - started


@contextmanager
def watching_the_card() -> Iterator[dict[str, float]]:
    """Afterwards, the share of time in which a kernel ran: from when that first reached a half, to the last time."""
    samples, ended, found = [], threading.Event(), {}

    def watch() -> None:
        while DEVICE.type == "cuda" and not ended.wait(0.1):
            samples.append(torch.cuda.utilization() / 100)

    threading.Thread(target=watch, daemon=True).start()
    yield found
    ended.set()
    if len(at_work := np.flatnonzero(np.array(samples) >= 0.5)):
        found["card_busy"] = float(np.mean(samples[at_work[0] : at_work[-1] + 1]))


def ours(folder: Path, settings: list[str], work: str) -> tuple[float, dict]:
    out, setup = folder / f"msdf-{work}", json.loads((folder / "task.json").read_text())
    command = ["tune", f"search.trials={task.TRIALS}"]
    if work == "list":
        command = ["ablate", "ablation.seeds=1", f"ablation.plan={json.dumps(dict(enumerate(setup['list'])))}"]
    if work == "ablation":
        plan = json.dumps({arch: {"model.arch": arch} for arch in setup["variants"]})
        command = [
            "ablate",
            f"ablation.plan={plan}",
            *(f"ablation.{key}={setup[key]}" for key in ("tune", "seeds")),
        ]
    started, seconds = time.time(), timed(["-m", "msdf", *command, *settings, f"out={out}"], folder)
    trials = read_trials(StudyFolder(out).record)
    spans = np.array([(trial.curve[-1]["time"] - trial.seconds, trial.curve[-1]["time"]) for trial in trials]) - started
    return seconds, {
        "best": max(trial.validation["accuracy"] for trial in trials if trial.validation),
        "epochs": sum(t.curve[-1]["epoch"] * (1 if t.continues is None else t.restart_share) for t in trials),
        "trials_at_once": sum(trial.seconds for trial in trials) / (spans.max() - spans.min()),
        "before_first_trial": spans.min(),
        "after_last_trial": seconds - spans.max(),
    }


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
    parser.add_argument(
        "--tune", type=int, default=task.ABLATION["tune"], help="trials for each variant of an ablation"
    )
    parser.add_argument("--widen", action="store_true", help="make BERT-tiny as large as bert-base")
    parser.add_argument("--settings", nargs="*", default=[], help="for msdf's resources")
    arguments, figures = parse(parser, "search")
    figures.add("card", **card())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        encoder = widen(arguments.encoder, folder / "wide") if arguments.widen else arguments.encoder
        settings = task.write_rows(arguments.file, folder, encoder, arguments.rows, arguments.rows // 2)
        task.write_task(task.plan_search(settings), folder, tune=arguments.tune)
        for work, name in itertools.product(arguments.work, ["msdf", *arguments.peers]):
            with watching_the_card() as busy:
                if name == "msdf":
                    seconds, result = ours(folder, settings + arguments.settings, work)
                    our_seconds = seconds
                else:
                    seconds, result = peer(folder, name, work)
            figures.add(work, player=name, seconds=seconds, over_msdf=seconds / our_seconds, **result, **busy)


if __name__ == "__main__":
    main()
