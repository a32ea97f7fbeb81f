"""What each hand-written CPU kernel saves: a short trial's CPU time without it, over the time with it.

python -m benchmarks.cpu_kernels FILE.csv ENCODER [--steps N] [--batch N] [--rounds N]    # columns: text, label from 0
"""

import argparse
import csv
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transformers

from benchmarks.gpu.ours import make_inputs
from msdf.config.schema import make_job
from msdf.models import attention, encoder, kernels, recurrent
from msdf.models.heads.baselines import Cls
from msdf.training import optimizer as optimizer_module
from msdf.training.allocator import keep_freed_memory
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner


def plain_clipping(optimizer, parameters, limit):
    vars(optimizer).pop("grad_scale", None)
    torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True)


NO_FILLER = [(module, "spare_rows", lambda count: 0) for module in (kernels, encoder)]
AS_ON_OTHER_DEVICES = SimpleNamespace(is_plain_cpu=lambda values: False)
# name: (the head that it is timed with, the attributes to replace to turn it off)
CASES = {
    "msdf": ("msdf", []),
    "oneDNN products": ("msdf", [(kernels, "_ONEDNN", False), *NO_FILLER]),
    "bf16 products": ("msdf", [(kernels, "_HAS_BF16", False)]),
    "filler rows": ("msdf", NO_FILLER),
    "transposes": ("msdf", [(kernels, "_transposed", lambda matrix: matrix.t().contiguous())]),
    "dropout masks": ("msdf", [(kernels, "dropout", torch.nn.functional.dropout)]),
    "attention": ("msdf", [(attention, "kernels", AS_ON_OTHER_DEVICES)]),
    "GRU scan": ("msdf", [(recurrent, "kernels", AS_ON_OTHER_DEVICES)]),
    "oneDNN in the scan": ("msdf", [(kernels, "_ONEDNN_MIN_WEIGHTS", np.inf)]),
    "clipping in AdamW": ("msdf", [(optimizer_module, "clip_next_step", plain_clipping)]),
    "allocator": ("msdf", []),  # runs in a process with glibc's own settings
    "cls": ("cls", []),
    "last-layer skip": ("cls", [(Cls, "first_token_only", False)]),
}
LEARNERS: dict[str, Learner] = {}
THREAD = ThreadPoolExecutor(1)


def trial_seconds(case: str, batches: np.ndarray) -> float:
    """Trains on the batches, then evaluates half as many rows."""
    arch, replacements = CASES[case]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        started = time.process_time()
        for step, batch in enumerate(batches):
            LEARNERS[arch].update(batch, step)
        LEARNERS[arch].predict("train", batches.ravel()[::2])
        return time.process_time() - started


def in_thread(case: str, batches: np.ndarray) -> float:
    """Ray Train runs a trial outside the main thread, where glibc manages memory differently."""
    return THREAD.submit(trial_seconds, case, batches).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("encoder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer, random = transformers.AutoTokenizer.from_pretrained(arguments.encoder), np.random.default_rng(0)
    with open(arguments.file, newline="", encoding="utf-8") as file:
        table = random.permutation(list(csv.DictReader(file)))[:3000]
    rows = [{"input_ids": tokenizer(row["text"])["input_ids"], "label": int(row["label"])} for row in table]
    inputs = make_inputs(arguments.encoder, max(row["label"] for row in rows) + 1, {"train": rows})
    config = transformers.AutoConfig.from_pretrained(arguments.encoder)
    for arch in ("msdf", "cls"):
        given = {"model.arch": arch, "train.fusion_lr": 1e-3, "train.max_length": 128, "train.seed": 0}
        blank = make_job(given)
        defaults = {
            key: value for key, value in blank.model.options.defaults_for(config).items() if key in blank.settings()
        }
        LEARNERS[arch] = Learner(make_job(defaults | given), inputs, DistributedContext(torch.device("cpu")))

    fork, seconds = multiprocessing.get_context("fork"), {case: [] for case in CASES}
    with ProcessPoolExecutor(1, fork, keep_freed_memory) as worker, ProcessPoolExecutor(1, fork) as plain_worker:
        for _ in range(arguments.rounds):
            batches = random.choice(len(rows), (arguments.steps, arguments.batch), replace=False)
            # Not timed: a warm worker has already compiled oneDNN's kernels for the filled shapes.
            for process, case in ((worker, "cls"), (worker, "msdf"), (plain_worker, "msdf")):
                process.submit(in_thread, case, batches).result()
            for case in map(str, random.permutation(list(CASES))):
                process = plain_worker if case == "allocator" else worker
                seconds[case].append(process.submit(in_thread, case, batches).result())
    for case, (arch, _) in CASES.items():
        ratios = np.divide(seconds[case], seconds[arch])
        spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{case:20}{np.median(seconds[case]):6.2f} s  {spread * (case != arch)}")


if __name__ == "__main__":
    main()
