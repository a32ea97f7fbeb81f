"""The nodes that a study has now, and those that an autoscaler may give it."""

import json
import math
import os
from dataclasses import dataclass

import psutil
import ray
from ray._private import utils

from msdf.runtime import HEAD, autoscaler
from msdf.search.capacity import Nodes


def this_machine() -> list[Nodes]:
    import torch

    memory = psutil.virtual_memory().available
    return [Nodes(utils.get_num_cpus(override_docker_cpu_warning=True), torch.cuda.device_count(), memory, 1, True)]


def use_the_nodes_cpus() -> None:
    """A job's driver inherits one thread from Ray's supervisor, yet scores whole splits. A job's own value stands."""
    job = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    if os.environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in job["runtime_env"].get("env_vars", {}):
        import torch

        os.environ["OMP_NUM_THREADS"] = str(cpus := max(int(this_machine()[0].cpus), 1))
        torch.set_num_threads(cpus)


def _nodes(resources: dict[str, float], count: int = 1) -> Nodes:
    has = {"CPU": 0, "GPU": 0, "memory": math.inf} | resources
    return Nodes(has["CPU"], has["GPU"], has["memory"], count, HEAD in has)


@dataclass(frozen=True)
class Cluster:
    head_id: str
    launchable: list[Nodes]
    fixed: list[Nodes] | None = None  # an embedded run's machine, measured before Ray took its share of the memory

    @classmethod
    def embedded(cls, machine: list[Nodes]) -> "Cluster":
        return cls(ray.get_runtime_context().get_node_id(), [], machine)

    @classmethod
    def joined(cls) -> "Cluster":
        head = next(node for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])
        types = ray.get(ray.remote(num_cpus=0, resources={HEAD: 0.001})(autoscaler.worker_types).remote())
        return cls(head["NodeID"], [_nodes(resources, count) for resources, count in types])

    def present(self) -> list[Nodes]:
        return self.fixed or [_nodes(node["Resources"]) for node in ray.nodes() if node["Alive"]]

    def largest(self, present: list[Nodes]) -> list[Nodes]:
        return [*(nodes for nodes in present if nodes.is_head), *self.launchable] if self.launchable else present
