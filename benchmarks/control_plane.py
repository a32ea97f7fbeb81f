"""What a trial costs the driver as a study grows, and whether workers' memory and the study's folder stay flat.

python -m benchmarks.control_plane [--trials 2000]         stand-in trials, which report but train nothing
python -m benchmarks.control_plane --real [--trials 200]   real trials of a tiny encoder

Either way the trials pass through the real Tune, worker pool, record, sampler, pruner and MLflow mirror.
"""

from __future__ import annotations  # cloudpickle does not send what only an annotation names

import argparse
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import msdf
from msdf.runtime import pool
from msdf.search.controller import Controller
from tests.support.encoders import save_encoder
from tests.support.samples import sample_rows, write_rows

BUSY = 0.95
TRIAL_MINUTES = (1, 5, 30)
MB = 1e6


def stand_in_loop(config: dict[str, Any]) -> None:
    """Only the first trial trains, so that the study has a model. The others are worse, so none replaces it."""
    from msdf.runtime import worker

    class StandIn(worker.Worker):
        def start(self, spec: Any, checkpoint: bytes | None) -> None:
            self.number, self.rungs = spec["number"], list(spec["rungs"])
            if self.number == 0:
                super().start(spec, checkpoint)

        def advance(self) -> dict[str, Any] | None:
            if self.number == 0:
                return super().advance()
            score, rung = random.Random(self.number).uniform(0, 0.05), self.rungs.pop(0) if self.rungs else None
            scores = dict.fromkeys(self.run.inputs.task.metrics, score)
            result = scores | {"step": rung or 100, "epoch": 1.0, "train_loss": 1.0, "evaluated": False}
            if rung:
                return result | {"rung": rung, "rung_score": 0.5 + score}
            return result | {"done": True, "best": {"validation": scores, "best_epoch": 1.0, "inference_ms": 1.0}}

    worker.Worker = StandIn
    worker.serve(config["pool"], config["mark"], config, 0, 1)


class StandInPool(pool.WorkerPool):
    def __init__(self, config: pool.PoolConfig) -> None:
        from msdf.runtime import pool

        pool._train_loop = stand_in_loop
        super().__init__(config)


@dataclass
class Sample:
    trials: int
    wall: float
    cpu: float
    driver: int
    worker: int = 0
    folder: int = 0


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and ".partial" not in str(path))


def sample(trials: int, out: Path | None) -> Sample:
    driver = psutil.Process()
    taken = Sample(trials, time.monotonic(), time.process_time(), driver.memory_info().rss)
    if out:
        workers = [child for child in driver.children(recursive=True) if child.name().startswith("ray::RayTrain")]
        taken.worker, taken.folder = max(child.memory_info().rss for child in workers), size_of(out / "weights")
    return taken


def run(job: list[str], trials: int, out: Path, real: bool) -> dict[int, Sample]:
    window = max(trials // 20, 1)
    marks, samples = {end - back for end in (2 * window, trials) for back in (0, window)}, {}
    finish, count = Controller._finish, iter(range(1, trials + 1))

    def counted(controller: Controller, *arguments: Any, **fields: Any) -> None:
        finish(controller, *arguments, **fields)
        if (done := next(count)) in marks:
            samples[done] = sample(done, out if real else None)

    with (
        mock.patch.object(Controller, "_finish", counted),
        mock.patch.object(pool, "WorkerPool", pool.WorkerPool if real else StandInPool),
    ):
        summary = msdf.tune(*job, f"search.trials={trials}", out=out, quiet=True)
    print(f"Trials: {summary['trials']}. MLflow: {summary['mlflow']['error'] or 'up to date'}.")
    print(f"Ending the study took {time.monotonic() - samples[trials].wall:.1f} s.")
    for end in (2 * window, trials):
        before, after = samples[end - window], samples[end]
        seconds = (after.wall - before.wall) / window
        print(
            f"At {end} trials: {1000 * seconds:.0f} ms a trial, {1000 * (after.cpu - before.cpu) / window:.0f} ms of "
            f"the driver's CPU, driver {after.driver / MB:.0f} MB"
            + (f", worker {after.worker / MB:.0f} MB, kept weights {after.folder / MB:.2f} MB" if real else "")
        )
        if not real:
            gpus = ", ".join(f"{busy_gpus(seconds, 60 * minutes)} at {minutes} min" for minutes in TRIAL_MINUTES)
            print(f"  GPUs that stay {BUSY:.0%} busy, by the length of a trial: {gpus}")
    parts = sorted(((size_of(path) or path.stat().st_size, path.name) for path in out.iterdir()), reverse=True)
    print(f"The folder holds {size_of(out) / MB:.1f} MB:", ", ".join(f"{n} {size / MB:.1f}" for size, n in parts[:6]))
    return samples


def busy_gpus(driver_seconds: float, trial_seconds: float) -> int:
    """The driver as one queue that every GPU waits in for each trial, by mean value analysis of the closed network."""
    queue, gpus = 0.0, 0
    while trial_seconds / (trial_seconds + (wait := driver_seconds * (1 + queue))) >= BUSY:
        gpus += 1
        queue = gpus * wait / (trial_seconds + wait)
    return gpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--real", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, encoder = write_rows(Path(scratch, "rows.csv"), sample_rows()), save_encoder(Path(scratch, "encoder"))
        job = [f"data.train={data}", f"model.encoder={encoder}", "train.epochs=2", "resources.concurrent_trials=1"]
        run(job, options.trials or (200 if options.real else 2000), Path(scratch, "out"), options.real)


if __name__ == "__main__":
    main()
