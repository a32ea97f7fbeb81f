"""The driver's answers to losses that are slow or unsafe to bring about with real workers."""

import pytest

from msdf.search.controller import Controller
from msdf.search.folder import Checkpoints, StudyFolder
from msdf.search.storage import Storage
from tests.support.plans import plan_of


@pytest.fixture
def controller(quick, tmp_path):
    plan, folder = plan_of("train", *quick, "recovery.retries=2"), StudyFolder(tmp_path)
    folder.begin({})
    return Controller(plan.job, plan.searcher, Storage(None, "macro_f1"), folder)


def lose(controller, cause="the node went"):
    controller.retry(0, cause)


def test_a_trial_that_keeps_losing_its_worker_fails_with_the_cause(controller):
    for _ in range(3):
        assert controller.next_trial()["number"] == 0
        lose(controller)
    assert (controller.wanted, controller.storage[0].error) == (
        0,
        "Its worker was lost 3 times, last with: the node went",
    )


def test_a_trial_that_gets_on_between_losses_is_never_given_up(controller):
    for step in range(10):
        controller.next_trial()
        Checkpoints(controller.folder.out).save(0, step + 1, b"")
        lose(controller)
    assert controller.storage[0].state == "running"


def test_a_worker_that_ray_kills_for_memory_comes_back_with_smaller_micro_batches(controller):
    sizes = []
    while spec := controller.next_trial():
        sizes.append((spec["settings"]["train.batch_size"], spec["settings"]["train.micro_batch_size"]))
        lose(controller, "1 worker(s) were killed due to the node running low on memory.")
    assert sizes == [(16, None), (16, 8), (16, 4)]
