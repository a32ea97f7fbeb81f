"""A timed search on a sample of each file, against the better baseline, on up to 2,000 of the file's other rows.

python -m benchmarks.search.small_tasks --task FILE ROWS ENCODER [--task ...] [--minutes 4]
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.figures import parse
from benchmarks.search.compare import timed
from benchmarks.search.task import write_split
from msdf.config.request import make_request
from msdf.data.corpus import load_corpus

TEST_ROWS = 2000


def accuracies(out: Path) -> dict[str, float]:
    summary = json.loads((out / "summary.json").read_text())
    named = {"msdf": summary["best"], "tf_idf": summary["floor"], "frozen": summary["frozen_encoder"]}
    return {name: scores["test"]["accuracy"] for name, scores in named.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs=3, action="append", required=True)
    parser.add_argument("--minutes", type=float, default=4)
    (arguments, figures), savings = parse(parser, "small_tasks"), []
    for file, rows, encoder in arguments.task:
        source = load_corpus(make_request(None, {"data.train": file, "data.test_share": 0}).job.data, 0).train
        train, rest = np.split(np.random.default_rng(0).permutation(len(source)), [int(rows)])
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            write_split(source, train, scratch / "train.csv")
            write_split(source, rest[:TEST_ROWS], scratch / "test.csv")
            settings = ["data.train=train.csv", "data.test=test.csv", f"model.encoder={encoder}", "out=out"]
            seconds = timed(["-m", "msdf", "tune", *settings, f"search.minutes={arguments.minutes}"], scratch)
            found, summary = accuracies(scratch / "out"), json.loads((scratch / "out/summary.json").read_text())
        savings.append(1 - (1 - found["msdf"]) / (1 - max(found["tf_idf"], found["frozen"])))
        averaged = len((summary["best"]["average"] or {}).get("trials", []))
        counts = summary["trials"] | {"averaged": averaged}
        figures.add(Path(file).name, rows=int(rows), seconds=seconds, **found, fewer_errors=savings[-1], **counts)
    figures.add("fewer errors", mean=fmean(savings), least=min(savings))


if __name__ == "__main__":
    main()
