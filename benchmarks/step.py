"""A training step on the fast path, beside the same model on batches padded to their longest text.

    python -m benchmarks.step data.train=FILE model.encoder=NAME [KEY=VALUE ...] [--steps N] [--skip-padded]

It also gives the useful work of the step as a share of this CPU's rate in a bare matrix product.
"""

import argparse
import time

import numpy as np
import torch

from benchmarks.work import useful_work
from msdf.config.request import make_request, parse_overrides
from msdf.models import kernels
from msdf.search.plan import make_plan
from msdf.search.searcher import Single
from msdf.search.trial_job import trial_job
from msdf.training.allocator import keep_freed_memory
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner

WARM_UP = 6


def product_rate(product) -> float:
    """FLOP/s on a large shape that suits both torch's own product and ours."""
    left, right = torch.randn(2048, 768), torch.randn(3072, 768)
    started = time.perf_counter()
    product(left, right)
    return 2 * 2048 * 768 * 3072 / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--skip-padded", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    plan = make_plan(make_request(None, parse_overrides(arguments.settings)), Single)
    inputs, size = plan.tokenized.of(plan.job.model).inputs(), plan.job.train.batch_size
    rows = np.random.default_rng(0).permutation(len(inputs.tokens["train"]))
    batches = list(rows[: size * (arguments.steps + WARM_UP)].reshape(-1, size))
    learners = {
        packed: Learner(
            trial_job(plan.request.job_with({"train.packed": packed}), plan.tokenized),
            inputs,
            DistributedContext(torch.device("cpu")),
        )
        for packed in ([True] if arguments.skip_padded else [True, False])
    }
    seconds: dict[bool, list[float]] = {packed: [] for packed in learners}
    rates: dict = {torch.nn.functional.linear: [], kernels.linear: []}
    for step, batch in enumerate(batches):
        for packed, learner in learners.items():  # all in turn, so that a drift in the machine's speed meets each
            started = time.perf_counter()
            learner.update(batch, step)
            seconds[packed].append(time.perf_counter() - started)
        for product, found in rates.items():
            found.append(product_rate(product))
    fast = sum(seconds[True][WARM_UP:])
    useful = useful_work(learners[True], np.concatenate(batches[WARM_UP:])) / fast
    print(f"{torch.get_num_threads()} threads, batch {size}, max length {learners[True].max_length}")
    print(f"fast path: {fast / arguments.steps:.3f} s a step, {useful / 1e9:.0f} useful GFLOP/s")
    for name, found in zip(("torch's own", "oneDNN's"), rates.values(), strict=True):
        rate = np.median(found[WARM_UP:])
        print(f"that is {useful / rate:.0%} of the {rate / 1e9:.0f} of {name} product")
    if False in seconds:
        padded = sum(seconds[False][WARM_UP:])
        print(f"padded to the longest: {padded / arguments.steps:.3f} s a step, {padded / fast:.2f}x as long")


if __name__ == "__main__":
    main()
