"""Training steps, evaluation, the switch between trials and memory: msdf beside Transformers' Trainer on one GPU.

    python -m benchmarks.gpu.compare [--players msdf stock tuned tuned+graphs] [--size base] [--steps 200]

It needs torch, transformers, accelerate and pydantic, and no data or hub. Without a GPU it runs on the CPU.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.cases import BATCH, DEVICE, SHAPES, SIZES, clock, params_of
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


def play(name: str, scratch: Path, arguments: argparse.Namespace) -> dict:
    """Each case's figures. The first case's warm-up is the run of trials from a cold start."""
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(scratch / name), "TRITON_CACHE_DIR": str(scratch / name)}
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which the peers' data loaders count on
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(min(torch.get_num_threads(), 4))
    steps, figures = arguments.steps, {}
    for data in arguments.shapes:
        shape = SHAPES[data]
        rows = shape.rows(BATCH * steps, 0), shape.rows(20 * steps, 1)
        player = PLAYERS[name](shape.save_encoder(scratch, arguments.size), shape, *rows)
        for arch in ("msdf", "cls"):
            torch.cuda.empty_cache()
            count, seconds = 1 if figures else arguments.trials, 0.0
            for trial in range(count):
                seconds += player.trial(arch, params_of(trial, shape), steps // 2)["seconds"]
                gc.collect()
            if not figures:
                print(f"{name}: {count} trials of {steps // 2} steps from a cold start took {seconds:.1f} s")
            figures[data, arch] = found = player.trial(arch, params_of(100, shape), steps)
            gc.collect()
            print(name, data, arch, {key: float(f"{each:.4g}") for key, each in found.items()}, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--players", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--trials", type=int, default=10)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.players:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(play, name, Path(scratch), arguments).result()
    rate, card = product_rate(), torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"\n{card}, torch {torch.__version__}: {rate / 1e12:.1f} TFLOP/s in a large bf16 product")
    for case, ours in results.pop("msdf", {}).items():
        ratios = (
            f"{ours[measure] / theirs[case][measure]:.2f}x {name} in {measure}"
            for measure in ("train", "evaluate")
            for name, theirs in results.items()
        )
        print(*case, f"{ours['flops'] / rate:.0%} of that rate", *ratios, sep=", ")


if __name__ == "__main__":
    main()
