"""What a GPU trains in a second when several trials share it, each in a process of its own.

python -m benchmarks.gpu.sharing [--sizes base mini tiny] [--counts 1 2 4]
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.cases import BATCH, SHAPES, SIZES, clock, params_of
from benchmarks.gpu.ours import Ours

SHAPE, STEPS = SHAPES["ag_news"], 20


def train(rank: int, encoders: list[str], arguments: argparse.Namespace, barrier, rates) -> None:
    torch.set_num_threads(2)
    batches = np.arange(BATCH * STEPS).reshape(STEPS, -1)
    for size, encoder in zip(arguments.sizes, encoders, strict=True):
        player = Ours(encoder, SHAPE, SHAPE.rows(batches.size, rank), SHAPE.rows(1, 0))
        learner = player.learner("msdf", params_of(0, SHAPE))
        for step, batch in enumerate(batches):
            learner.update(batch, step)
        for count in arguments.counts:
            clock()
            barrier.wait()
            started, done = clock(), 0
            while rank < count and clock() - started < arguments.seconds:
                for step, batch in enumerate(batches[done % STEPS :][:10]):
                    learner.update(batch, step)
                done += 10
            rates[rank] = BATCH * done / (clock() - started)
            barrier.wait()
            if rank == 0:
                print(f"{size}, {count} at once: {sum(rates):,.0f} examples a second in all", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--seconds", type=float, default=1.5)
    arguments = parser.parse_args()
    spawn, most = multiprocessing.get_context("spawn"), max(arguments.counts)
    with tempfile.TemporaryDirectory() as scratch:
        encoders = [SHAPE.save_encoder(Path(scratch), size) for size in arguments.sizes]
        torch.multiprocessing.spawn(train, (encoders, arguments, spawn.Barrier(most), spawn.Array("d", most)), most)


if __name__ == "__main__":
    main()
