import math

import pytest

from msdf.config.schema import ResourcesConfig
from msdf.errors import UserError
from msdf.runtime.nodes import Nodes, size_group, training_nodes

GB = 1e9
LAPTOP = [Nodes(8, 0, 32 * GB, 1, is_head=True)]
HEAD = Nodes(16, 0, math.inf, 1, is_head=True)
GPU_CLUSTER = [HEAD, Nodes(48, 4, math.inf, 3)]


@pytest.mark.parametrize(
    ("cluster", "settings", "useful", "memory", "expected"),  # expected: workers, CPUs, GPUs, groups
    [
        (LAPTOP, {}, 1, 0, (1, 8, 0, 1)),
        (LAPTOP, {}, 2, 0, (1, 4, 0, 2)),
        (LAPTOP, {}, 50, 0, (1, 1, 0, 8)),
        (LAPTOP, {}, 50, 15 * GB, (1, 4, 0, 2)),
        (LAPTOP, {"concurrent_trials": 4}, 1, 99 * GB, (1, 2, 0, 4)),
        (LAPTOP, {"workers_per_trial": 2}, 5, 99 * GB, (2, 4, 0, 1)),
        (GPU_CLUSTER, {}, 1, 0, (1, 4, 1, 12)),
        (GPU_CLUSTER, {"gpus_per_worker": 1 / 3}, 1, 0, (1, 4, 1 / 3, 36)),
        (GPU_CLUSTER, {"gpus_per_worker": 0.4}, 1, 0, (1, 4, 0.4, 24)),
        (GPU_CLUSTER, {"workers_per_trial": 5}, 1, 0, (5, 4, 1, 2)),
        ([HEAD, Nodes(2, 0, math.inf, 1)], {}, 1, 0, (1, 2, 0, 1)),
    ],
)
def test_slots_fill_the_nodes_that_train(cluster, settings, useful, memory, expected):
    size = size_group(ResourcesConfig(**settings), cluster, useful, memory)
    assert (size.workers, size.cpus, size.gpus, size.count_on(training_nodes(cluster))) == expected


def cards(count, memory, cpus=16):
    return [Nodes(cpus, count, 128 * GB, 1, True, memory * GB)]


@pytest.mark.parametrize(
    ("cluster", "settings", "useful", "expected"),
    [
        (cards(1, 80), {}, 5, 4),
        (cards(1, 80), {}, 1, 1),
        (cards(2, 80), {}, 5, 2),
        (cards(4, 80), {}, 5, 1),
        (cards(1, 16), {}, 5, 2),
        (cards(1, 4), {}, 5, 1),
        (cards(1, 0), {}, 5, 1),
        (cards(1, 80, cpus=4), {}, 5, 2),
        (cards(1, 80), {"cpus_per_worker": 16}, 5, 1),
        (cards(1, 80), {"concurrent_trials": 3}, 5, 3),
        (cards(1, 80), {"gpus_per_worker": 1}, 5, 1),
        (cards(2, 80), {"workers_per_trial": 2}, 50, 1),
    ],
)
def test_trials_share_a_gpu_as_far_as_memory_cpus_and_the_study_allow(cluster, settings, useful, expected):
    size = size_group(ResourcesConfig(**settings), cluster, useful, worker_memory=7 * GB, trials_a_gpu=4)
    assert size.gpus == 1 / expected
    assert size.workers_on(cluster[0]) == expected * cluster[0].gpus


@pytest.mark.parametrize(
    ("cluster", "settings", "cause"),
    [
        (LAPTOP, {"gpus_per_worker": 1}, "1 GPU, and the nodes"),
        (LAPTOP, {"cpus_per_worker": 9}, "9 CPUs"),
        (GPU_CLUSTER, {"workers_per_trial": 13}, "13 workers"),
        (GPU_CLUSTER, {"workers_per_trial": 2, "gpus_per_worker": 0.5}, "cannot share a GPU"),
    ],
)
def test_a_slot_that_cannot_exist_is_an_error(cluster, settings, cause):
    with pytest.raises(UserError, match=cause):
        size_group(ResourcesConfig(**settings), cluster, 1)
