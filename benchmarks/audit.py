"""Of the rows that `msdf audit` puts first, the share whose labels were flipped on purpose.

python -m benchmarks.audit FILE [--encoder ID] [--share 0.05]
"""

import argparse
import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.figures import parse
from benchmarks.search.compare import timed
from benchmarks.search.task import write_split
from msdf.config.schema import DataConfig
from msdf.data.corpus import load_corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--share", type=float, default=0.05)
    arguments, figures = parse(parser, "audit")
    corpus = load_corpus(DataConfig(train=arguments.file, test_share=0, folds=2), 0)
    random, labels, classes = np.random.default_rng(0), corpus.train.labels.copy(), corpus.task.outputs
    flipped = random.choice(len(labels), round(arguments.share * len(labels)), replace=False)
    labels[flipped] = (labels[flipped] + random.integers(1, classes, len(flipped))) % classes
    with tempfile.TemporaryDirectory() as name:
        write_split(replace(corpus.train, labels=labels), np.arange(len(labels)), Path(name, "rows.csv"))
        command = ["audit", "rows.csv", f"model.encoder={arguments.encoder}", "--top", str(len(flipped))]
        seconds = timed(["-m", "msdf", *command], Path(name))
        with Path(name, "printed").open(newline="") as file:
            listed = [int(row["row"]) - 1 for row in csv.DictReader(file)]
    figures.add(arguments.file, rows=len(labels), seconds=seconds, flipped_among_top=np.isin(listed, flipped).mean())


if __name__ == "__main__":
    main()
