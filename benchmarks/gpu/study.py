"""A default search, `msdf predict` with its winner, then the same search killed halfway and resumed.

python -m benchmarks.gpu.study ENCODER TRAIN.csv TEST.csv [KEY=VALUE ...]
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.figures import parse
from benchmarks.gpu.cases import card
from benchmarks.search.compare import timed
from msdf.search.folder import StudyFolder
from msdf.search.storage import read_trials


def finished(folder: StudyFolder) -> dict:
    trials = read_trials(folder.record) if folder.summary.exists() else []
    return {trial.number: trial for trial in trials if trial.state != "running"}


def outcome(folder: StudyFolder) -> dict:
    states = Counter(trial.state for trial in finished(folder).values())
    return {"test": json.loads(folder.summary.read_text())["best"]["test"]["accuracy"], **states}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("encoder", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--kill-after", type=int, default=8, help="finished trials")
    arguments, figures = parse(parser, "study")
    figures.add("card", **card())
    tune = ["-m", "msdf", "tune", f"model.encoder={arguments.encoder}", *arguments.settings]
    tune += [f"data.{split}={Path(getattr(arguments, split)).absolute()}" for split in ("train", "test")]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        whole, killed = StudyFolder(scratch / "whole"), StudyFolder(scratch / "killed")
        figures.add("tune", seconds=timed([*tune, f"out={whole.out}"], scratch), **outcome(whole))

        test, answers = Path(arguments.test).absolute(), scratch / "printed"
        seconds = timed(["-m", "msdf", "predict", str(whole.out), str(test)], scratch)
        with test.open(newline="", encoding="utf-8") as given, answers.open(newline="") as found:
            right = [a["label"] == b["label"] for a, b in zip(*map(csv.DictReader, (given, found)), strict=True)]
        figures.add("predict", seconds=seconds, test=sum(right) / len(right))

        command = [*tune, f"out={killed.out}"]
        with subprocess.Popen([sys.executable, *command], cwd=scratch, stdout=subprocess.DEVNULL) as driver:
            while len(finished(killed)) < arguments.kill_after and driver.poll() is None:
                time.sleep(0.2)
            driver.kill()
        before, seconds = finished(killed), timed(command, scratch)
        kept = sum(finished(killed)[number] == trial for number, trial in before.items())
        figures.add("resume", seconds=seconds, finished_before=len(before), kept=kept, **outcome(killed))


if __name__ == "__main__":
    main()
