"""Records the whole validation curves of many configurations, for replay.py. A second call goes on from the first.

python -m benchmarks.search.curves LABELLED_FILE CURVES.jsonl [--count 60] [--part I/N]
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import optuna
import torch

from benchmarks.search import task
from msdf.search.trial_job import trial_job
from msdf.training.distributed import DistributedContext
from msdf.training.trial import TrialRun

PERCENTS = (5, 10, 15, 20, 33.3, 50, 66.6)  # 33.3 and 66.6 fall on the ends of epochs


def curve_of(run: TrialRun) -> list[float]:
    scores = []
    for percent in (*PERCENTS, 100):
        run.run_until(math.ceil(run.steps * percent / 100))
        scores.append(run.score_sample()["accuracy"])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("curves", type=Path)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--part", default="0/1", help="which share of the configurations this process takes")
    arguments = parser.parse_args()
    part, parts = map(int, arguments.part.split("/"))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        plan = task.plan_search(task.write_rows(arguments.file, Path(scratch), task.TINY))
    inputs = plan.tokenized.of(plan.job.model).inputs()
    space = {key: optuna.distributions.distribution_to_json(each) for key, each in task.distributions(plan).items()}
    arguments.curves.touch()
    done = {json.loads(line)["index"] for line in arguments.curves.read_text().splitlines()}
    for index, params in list(enumerate(task.configurations(plan, arguments.count)))[part::parts]:
        if index not in done:
            job = trial_job(plan.request.job_with(params), plan.tokenized)
            scores = curve_of(TrialRun(job, inputs, DistributedContext(torch.device("cpu"))))
            line = {"index": index, "params": params, "percents": [*PERCENTS, 100], "scores": scores}
            with arguments.curves.open("a") as file:
                print(json.dumps(line | ({} if index else {"space": space})), file=file)


if __name__ == "__main__":
    main()
