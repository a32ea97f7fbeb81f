"""What a GPU trains in a second when several trials share it, each in a process of its own.

python -m benchmarks.gpu.sharing [--sizes base mini tiny] [--counts 1 2 4]
"""

import argparse
import gc
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.figures import Figures, parse
from benchmarks.gpu.cases import BATCH, SHAPES, SIZES, card, clock, params_of
from benchmarks.gpu.ours import Ours
from msdf.models.graphs import release_memory

SHAPE, STEPS = SHAPES["ag_news"], 20


def train(rank: int, encoders: list[str], arguments: argparse.Namespace, figures: Figures, barrier, rates) -> None:
    torch.set_num_threads(2)
    batches = np.arange(BATCH * STEPS).reshape(-1, arguments.batch)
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
                for step, batch in enumerate(batches[done % len(batches) :][:10]):
                    learner.update(batch, step)
                    done += 1
            rates[rank] = arguments.batch * done / (clock() - started)
            barrier.wait()
            if rank == 0:
                memory = torch.cuda.memory_reserved() / 1e9
                figures.add("sharing", size=size, trials=count, examples_a_second=sum(rates), memory=memory)
        del learner
        gc.collect()
        release_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--batch", type=int, choices=(16, 32, BATCH), default=32)
    arguments, figures = parse(parser, "sharing")
    figures.add("card", **card())
    spawn, most = multiprocessing.get_context("spawn"), max(arguments.counts)
    with tempfile.TemporaryDirectory() as scratch:
        encoders = [SHAPE.save_encoder(Path(scratch), size) for size in arguments.sizes]
        shared = (encoders, arguments, figures, spawn.Barrier(most), spawn.Array("d", most))
        torch.multiprocessing.spawn(train, shared, most)


if __name__ == "__main__":
    main()
