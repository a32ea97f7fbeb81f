"""MSDF's accuracy over seeds on this machine's best device, to set a GPU's beside a CPU's.

python -m benchmarks.gpu.accuracy ENCODER FILE.csv    # columns: text, and label counted from 0
"""

import argparse
import csv

import numpy as np
import transformers

from benchmarks.figures import parse
from benchmarks.gpu.cases import DEVICE, card
from benchmarks.gpu.ours import make_inputs
from msdf.config.schema import Job
from msdf.training.distributed import DistributedContext
from msdf.training.trial import TrialRun

TRAIN = {"lr": 2e-4, "head_lr": 1e-3, "fusion_lr": 1e-3, "epochs": 3, "max_length": 128}  # BERT-tiny's recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder")
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, default=3000, help="for training, and as many for validation")
    parser.add_argument("--seeds", type=int, default=5)
    arguments, figures = parse(parser, "accuracy")
    figures.add("card", **card())
    tokenizer, count = transformers.AutoTokenizer.from_pretrained(arguments.encoder), arguments.rows
    with open(arguments.file, newline="", encoding="utf-8") as file:
        table = np.random.default_rng(0).permutation(list(csv.DictReader(file)))[: 2 * count]
    rows = [{"input_ids": tokenizer(row["text"])["input_ids"], "label": int(row["label"])} for row in table]
    splits = {"train": rows[:count], "validation": rows[count:]}
    inputs, scores = make_inputs(arguments.encoder, max(row["label"] for row in rows) + 1, splits), []
    for seed in range(arguments.seeds):
        job = Job(model={"dropout": 0.3, "num_heads": 2}, train=TRAIN | {"seed": seed})
        run = TrialRun(job, inputs, DistributedContext(DEVICE))
        scores.append(100 * run.run_until(run.steps)[-1]["validation"]["accuracy"])
        figures.add("trial", seed=seed, accuracy=scores[-1])
    figures.add("accuracy", mean=np.mean(scores), standard_deviation=np.std(scores, ddof=1))


if __name__ == "__main__":
    main()
