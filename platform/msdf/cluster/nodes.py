"""What a cluster has now, and what its autoscaler may give it."""

import math

import psutil
import ray
from ray._private import state, utils

from msdf.cluster.stand_in import HEAD
from msdf.study.capacity import Nodes

_UNLIMITED = 10_000


def this_machine() -> list[Nodes]:
    import torch

    memory = psutil.virtual_memory().available
    return [Nodes(utils.get_num_cpus(override_docker_cpu_warning=True), torch.cuda.device_count(), memory, 1, True)]


def present() -> list[Nodes]:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Nodes(has.get("CPU", 0), has.get("GPU", 0), has.get("memory", math.inf), 1, HEAD in has) for has in alive]


def head_id() -> str:
    return next(node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])


def largest() -> list[Nodes]:
    config, now = state.state.get_cluster_config(), present()
    if config is None:
        return now
    groups = [
        Nodes(
            group.resources.get("CPU", 0),
            group.resources.get("GPU", 0),
            group.resources.get("memory", math.inf),
            _UNLIMITED if group.max_count < 0 else group.max_count,
        )
        for group in config.node_group_configs
        if group.max_count and "head" not in group.name.lower()
    ]
    return [*(nodes for nodes in now if nodes.is_head), *groups] if groups else now
