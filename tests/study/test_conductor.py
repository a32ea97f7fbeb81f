"""The driver's answers to losses that are slow or unsafe to bring about with real workers."""

import pytest

from msdf.study.conductor import Conductor
from msdf.study.folder import StudyFolder
from msdf.study.record import Record
from tests.support.plans import plan_of


@pytest.fixture
def conductor(quick, tmp_path):
    plan, folder = plan_of("train", *quick, "recovery.retries=2"), StudyFolder(tmp_path)
    folder.begin({})
    return Conductor(plan.job, plan.proposer, Record(None, "macro_f1"), folder)


def lose(conductor, cause="the node went"):
    conductor.hear(0, {"kind": "lost", "error": cause}, None)


def test_a_trial_that_keeps_losing_its_worker_fails_with_the_cause(conductor):
    for _ in range(3):
        assert conductor.next_order().number == 0
        lose(conductor)
    assert (conductor.wanted, conductor.record[0].error) == (0, "Its worker was lost 3 times, last with: the node went")


def test_a_trial_that_gets_on_between_losses_is_never_given_up(conductor):
    for step in range(10):
        conductor.next_order()
        conductor.hear(0, {"kind": "checkpoint", "step": step}, lambda: b"")
        lose(conductor)
    assert conductor.record[0].state == "running"


def test_a_worker_that_ray_kills_for_memory_comes_back_with_smaller_micro_batches(conductor):
    sizes = []
    while order := conductor.next_order():
        sizes.append((order.job.train.batch_size, order.job.train.micro_batch_size))
        lose(conductor, "1 worker(s) were killed due to the node running low on memory.")
    assert sizes == [(16, None), (16, 8), (16, 4)]
