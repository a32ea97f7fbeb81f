"""A training step on the fast path, beside the same model on batches padded to their longest text.

    python -m benchmarks.step data.train=FILE model.encoder=NAME [KEY=VALUE ...] [--steps N] [--skip-padded]

It also gives the useful work of the step as a share of the best matrix-product rate measured on this CPU.
"""

import argparse
import time

import numpy as np
import torch

from benchmarks.work import useful_work
from msdf.config.request import make_request, parse_overrides
from msdf.models import kernels
from msdf.study.plan import make_plan
from msdf.study.proposer import Single
from msdf.study.resolve import resolve
from msdf.training.learner import Learner
from msdf.training.team import Team


def product_rate() -> float:
    """The best of torch's own product and ours, in FLOP/s, on a shape that suits both."""
    left, right, best = torch.randn(4096, 768), torch.randn(3072, 768), np.inf
    for product in [torch.nn.functional.linear, kernels.linear] * 6:
        started = time.perf_counter()
        product(left, right)
        best = min(best, time.perf_counter() - started)
    return 2 * 4096 * 768 * 3072 / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--skip-padded", action="store_true")
    arguments = parser.parse_args()
    plan = make_plan(make_request(None, parse_overrides(arguments.settings)), Single)
    inputs, size = plan.materials.of(plan.job.model).inputs(), plan.job.train.batch_size
    rows = np.random.default_rng(0).permutation(len(inputs.tokens["train"]))
    batches = list(rows[: size * (arguments.steps + 2)].reshape(-1, size))
    learners = {
        packed: Learner(
            resolve(plan.request.given | {"train.packed": packed}, plan.materials), inputs, Team(torch.device("cpu"))
        )
        for packed in ([True] if arguments.skip_padded else [True, False])
    }
    seconds: dict[bool, list[float]] = {packed: [] for packed in learners}
    for step, batch in enumerate(batches):
        for packed, learner in learners.items():  # in turn, so that a drift in the machine's speed meets both
            started = time.perf_counter()
            learner.update(batch, step)
            seconds[packed].append(time.perf_counter() - started)
    fast, rate = sum(seconds[True][2:]), product_rate()
    useful = useful_work(learners[True], np.concatenate(batches[2:])) / fast
    print(f"{torch.get_num_threads()} threads, batch {size}, max length {learners[True].max_length}")
    print(f"fast path: {fast / arguments.steps:.3f} s a step")
    print(f"useful work: {useful / 1e9:.0f} GFLOP/s, {useful / rate:.0%} of the CPU's {rate / 1e9:.0f}")
    if False in seconds:
        padded = sum(seconds[False][2:])
        print(f"padded to the longest: {padded / arguments.steps:.3f} s a step, {padded / fast:.2f}x as long")


if __name__ == "__main__":
    main()
