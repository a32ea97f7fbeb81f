"""Kills a study's driver with SIGKILL at random moments, and checks that every resume loses nothing.

python -m benchmarks.soak [--kills 20] [--kills-per-study 5] [--seed 0]
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.encoders import save_encoder
from tests.support.processes import Command, msdf_command, until
from tests.support.samples import sample_rows, write_rows
from tests.support.whole import assert_whole, finished_trials

TRIALS_PER_KILL = 4


def moments(driver: Command, out: Path, finished: int) -> dict[str, tuple[Callable[[], object], float]]:
    """For each phase of a run, the sign that it has begun, and the most seconds to let it go on."""
    return {
        "opening the folder": (lambda: "Out  " in driver.output, 5),
        "starting workers": (lambda: "Each trial gets" in driver.output, 8),
        "training": (lambda: len(finished_trials(out)) > finished, 1.5),
        "concluding": (lambda: (out / "model").exists(), 1.5),
    }


def soak(folder: Path, job: list[str], kills: int, chance: random.Random) -> None:
    out, trials = folder / "out", TRIALS_PER_KILL * kills
    job = [*job, f"search.trials={trials}", f"out={out}"]
    early = chance.choices(["opening the folder", "starting workers", "training"], [1, 2, 4], k=kills - 1)
    kept: dict = {}
    for phase in [*early, "concluding"]:
        with msdf_command("tune", *job) as driver:
            has_begun, longest = moments(driver, out, len(kept))[phase]
            driver.until(has_begun)
            time.sleep(delay := chance.uniform(0, longest))
            driver.family()
            assert driver.process.poll() is None, "the driver ended before its kill"
            driver.process.kill()
            until(lambda driver=driver: not driver.family(), "Ray to end with its driver")
        assert finished_trials(out).items() >= kept.items(), "a finished trial was lost or ran again"
        kept = finished_trials(out)
        print(f"killed {delay:.1f} s into {phase}; {len(kept)} of {trials} trials are finished", flush=True)
    with msdf_command("tune", *job) as driver:
        assert driver.wait() == 0
    assert_whole(out, trials)
    assert finished_trials(out).items() >= kept.items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kills-per-study", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        data, encoder = write_rows(Path(scratch, "rows.csv"), sample_rows()), save_encoder(Path(scratch, "encoder"))
        job = [f"data.train={data}", f"model.encoder={encoder}", "train.epochs=2", "train.batch_size=16"]
        job += ["recovery.checkpoint_minutes=0.002"]
        for done in range(0, options.kills, options.kills_per_study):
            kills = min(options.kills_per_study, options.kills - done)
            soak(Path(scratch, str(done)), job, kills, chance)
            print(f"The study is whole: {done + kills} of {options.kills} kills survived.", flush=True)


if __name__ == "__main__":
    main()
