"""Training steps, evaluation, the switch between trials and memory: msdf beside Transformers' Trainer on one GPU.

    python -m benchmarks.gpu.compare [--players msdf stock tuned tuned+graphs] [--size base] [--steps 120]

The players that compile do so side by side, in their first trial. After that each has the machine to itself.
It needs torch, transformers, accelerate and pydantic, and no data or hub. Without a GPU it runs on the CPU.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.figures import Figures, parse
from benchmarks.gpu.cases import BATCH, DEVICE, SHAPES, SIZES, card, clock, params_of
from benchmarks.gpu.ours import Ours
from benchmarks.gpu.peer import Peer

PLAYERS = {
    "msdf": Ours,
    "stock": partial(Peer, tuned=False),
    "tuned": partial(Peer, tuned=True),
    "tuned+graphs": partial(Peer, tuned=True, graphs=True),
}


def product_rate() -> float:
    side = 8192 if DEVICE.type == "cuda" else 512
    left, right, times = *torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16), []
    for _ in range(20):
        started = clock()
        left @ right
        times.append(clock() - started)
    return 2 * side**3 / min(times)


def play(name: str, scratch: Path, arguments: argparse.Namespace, figures: Figures, ready, turn) -> dict:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(scratch / name), "TRITON_CACHE_DIR": str(scratch / name)}
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which the peers' data loaders count on
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(min(torch.get_num_threads(), 4))
    steps, players, results = arguments.steps, {}, {}

    def trial(data: str, arch: str, number: int, steps: int) -> dict[str, float]:
        found = players[data].trial(arch, params_of(number, SHAPES[data]), steps)
        gc.collect()
        return found

    def cold_trial(number: int) -> float:
        return trial(arguments.shapes[0], "msdf", number, steps // 2)["seconds"]

    try:
        for data in arguments.shapes:
            shape = SHAPES[data]
            rows = shape.rows(BATCH * steps, 0), shape.rows(32 * steps, 1)
            players[data] = PLAYERS[name](shape.save_encoder(scratch, arguments.size), shape, *rows)
        seconds = [cold_trial(0)] if name.startswith("tuned") else []
    finally:
        ready.wait()
    with turn:
        seconds += map(cold_trial, range(len(seconds), arguments.trials))
        figures.add("cold start", player=name, trials=len(seconds), seconds=sum(seconds), first=seconds[0])
        for data, arch in itertools.product(arguments.shapes, ("msdf", "cls")):
            torch.cuda.empty_cache()
            results[data, arch] = trial(data, arch, 100, steps)
            figures.add("speed", player=name, data=data, arch=arch, **results[data, arch])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--players", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--trials", type=int, default=10)
    (arguments, figures), spawn = parse(parser, "compare"), multiprocessing.get_context("spawn")
    figures.add("card", **card(), bf16_flops=(rate := product_rate()))
    count = len(arguments.players)
    with (
        tempfile.TemporaryDirectory() as scratch,
        spawn.Manager() as manager,
        ProcessPoolExecutor(count, spawn) as pool,
    ):
        for data in arguments.shapes:
            SHAPES[data].save_encoder(Path(scratch), arguments.size)
        shared = (Path(scratch), arguments, figures, manager.Barrier(count), manager.Lock())
        playing = {name: pool.submit(play, name, *shared) for name in arguments.players}
        results = {name: future.result() for name, future in playing.items()}
    for (data, arch), ours in results.pop("msdf", {}).items():
        ratios = {
            f"{measure} over {name}": ours[measure] / theirs[data, arch][measure]
            for measure in ("train", "evaluate")
            for name, theirs in results.items()
        }
        figures.add("ratios", data=data, arch=arch, share_of_bf16_rate=ours["flops"] / rate, **ratios)


if __name__ == "__main__":
    main()
