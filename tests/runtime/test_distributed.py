"""Two workers' summed gradients against one worker's, over gloo."""

import multiprocessing
import os
import sys

import numpy as np
import torch

from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from tests.support.faults import Faults
from tests.support.plans import plan_of

BATCHES = [np.arange(16), np.arange(13), np.arange(1)]  # even, uneven, and one that leaves a worker without rows


def gradients(job, context):
    plan = plan_of("train", *job)
    learner = Learner(plan.searcher.first, plan.tokenized.of(plan.job.model).inputs(), context)
    return [(learner.gradients(batch, 0), [each.grad for each in learner.parameters]) for batch in BATCHES]


def as_member(job, rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    try:
        return gradients(job, DistributedContext(torch.device("cpu"), rank, 2))
    finally:
        torch.distributed.destroy_process_group()


def test_two_workers_give_the_gradients_of_one(quick, still_encoder, tmp_path):
    job = [*quick, Faults(tmp_path).head, f"model.encoder={still_encoder}", "model.dropout=0"]
    other = multiprocessing.get_context("spawn").Process(target=as_member, args=(job, 1, tmp_path / "store"))
    other.start()
    shared, alone = as_member(job, 0, tmp_path / "store"), gradients(job, DistributedContext(torch.device("cpu")))
    other.join()
    for (loss, grads), (own_loss, own_grads) in zip(shared, alone, strict=True):
        assert sum(grad is None for grad in own_grads) == 2  # the head's unused layer
        torch.testing.assert_close((loss, grads), (own_loss, own_grads), atol=1e-6, rtol=1e-3)
