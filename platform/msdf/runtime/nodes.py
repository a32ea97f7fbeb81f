"""The nodes that a study has, those that an autoscaler may give it, and how many worker groups fit on them."""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import psutil
import ray
import yaml

from msdf.config.schema import ResourcesConfig
from msdf.environment import gpu_preview
from msdf.errors import UserError
from msdf.runtime.ray_private import kuberay_config

HEAD = "node:__internal_head__"  # the resource that only a head node has
_CPUS_FOR_A_GPU, _CPUS_FOR_A_SHARE = 4, 2
# Ray names a node's cards, but not their memory. In GB, of each name's smallest variant.
_CARDS = {"T4": 15, "V100": 16, "L4": 22, "A10": 22, "A10G": 22, "A100": 40, "L40S": 44, "H100": 80, "H200": 140}
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Nodes:
    """Nodes of one kind."""

    cpus: float
    gpus: float
    memory: float  # bytes; infinite where unknown
    count: int
    is_head: bool = False
    card_memory: float = 0  # bytes on each GPU; 0 where unknown


@dataclass(frozen=True)
class GroupSize:
    """What one worker group books: the workers of one trial, kept warm from trial to trial."""

    workers: int
    cpus: int
    gpus: float
    memory: float = 0  # a worker's estimated need, which limits how many are started unasked

    @property
    def resources(self) -> dict[str, float]:
        """One worker's, in Ray's terms."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def workers_on(self, nodes: Nodes) -> int:
        fitting = nodes.cpus // self.cpus
        if self.gpus:
            fitting = min(fitting, int(nodes.gpus) * math.floor(1 / self.gpus + 1e-6))
        if self.memory and math.isfinite(nodes.memory):
            fitting = min(fitting, max(nodes.memory // self.memory, self.workers))
        return int(fitting) * nodes.count

    def count_on(self, cluster: list[Nodes]) -> int:
        return sum(map(self.workers_on, cluster)) // self.workers

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"


def training_nodes(cluster: list[Nodes]) -> list[Nodes]:
    """The head trains only in a cluster that has no other node, and can have none."""
    return [nodes for nodes in cluster if not nodes.is_head and nodes.count] or cluster


def _gpu_share(config: ResourcesConfig, cluster: list[Nodes], asked: int, worker_memory: float, most: int) -> float:
    """Trials share a GPU only if they fit its memory and its node's, and are enough to fill every GPU so."""
    if not (with_gpus := [nodes for nodes in cluster if nodes.gpus and nodes.count]):
        return 0
    cpus = _CPUS_FOR_A_SHARE if config.cpus_per_worker == "auto" else config.cpus_per_worker
    limits = [most if config.workers_per_trial == 1 else 1, asked / sum(n.gpus * n.count for n in with_gpus)]
    for nodes in with_gpus:
        memory = min(nodes.card_memory, nodes.memory / nodes.gpus)
        limits += [nodes.cpus / nodes.gpus / cpus, memory / max(worker_memory, 1)]
    return 1 / max(int(min(limits)), 1)


def size_group(
    config: ResourcesConfig, largest: list[Nodes], useful: int, worker_memory: float = 0, trials_a_gpu: int = 1
) -> GroupSize:
    """The size for a cluster at its largest. At most `useful` trials share the cores, or the GPUs."""
    cluster, workers, gpus = training_nodes(largest), config.workers_per_trial, config.gpus_per_worker
    asked = useful if config.concurrent_trials == "auto" else config.concurrent_trials
    if gpus == "auto":
        gpus = _gpu_share(config, cluster, asked, worker_memory, trials_a_gpu)
    if 0 < gpus < 1 and workers > 1:
        raise UserError(
            "A trial's workers cannot share a GPU: with resources.workers_per_trial above 1, use whole GPUs."
        )
    memory = worker_memory if config.concurrent_trials == "auto" and not gpus else 0
    if config.cpus_per_worker != "auto":
        cpus = config.cpus_per_worker
    elif gpus:
        shares = [nodes.cpus * gpus // nodes.gpus for nodes in cluster if nodes.gpus]
        cpus = max(int(min([*shares, _CPUS_FOR_A_GPU])), 1)
    else:
        groups = max(min(asked, GroupSize(workers, 1, 0, memory).count_on(cluster)), 1)
        sizes = range(int(max(nodes.cpus for nodes in cluster)), 0, -1)
        cpus = next((size for size in sizes if GroupSize(workers, size, 0, memory).count_on(cluster) >= groups), 1)
    group = GroupSize(workers, cpus, gpus, memory)
    if not group.count_on(cluster):
        kinds = "; ".join(f"{nodes.count} x ({nodes.cpus:g} CPUs, {nodes.gpus:g} GPUs)" for nodes in cluster)
        raise UserError(f"A trial needs {group}, and the nodes that can train do not hold that: {kinds}.")
    return group


def this_machine() -> list[Nodes]:
    import torch

    count, memory = torch.cuda.device_count(), 0
    with suppress(RuntimeError):  # a broken driver is for a worker to report, and only if it books a GPU
        cards = range(count if gpu_preview() else 0)
        memory = min((torch.cuda.get_device_properties(card).total_memory for card in cards), default=0)
    return [Nodes(joblib.cpu_count(), count, psutil.virtual_memory().available, 1, True, memory)]


def use_the_nodes_cpus() -> None:
    """A job's driver inherits one thread from Ray's supervisor, yet scores whole splits. A job's own value stands."""
    job = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    if os.environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in job["runtime_env"].get("env_vars", {}):
        import torch

        os.environ["OMP_NUM_THREADS"] = str(cpus := joblib.cpu_count())
        torch.set_num_threads(cpus)


def _nodes(resources: dict[str, float], count: int = 1) -> Nodes:
    has = {"CPU": 0, "GPU": 0, "memory": math.inf} | resources
    card = next((size for name, size in _CARDS.items() if f"accelerator_type:{name}" in has), 0)
    return Nodes(has["CPU"], has["GPU"], has["memory"], count, HEAD in has, 1e9 * card)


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
        types = ray.get(ray.remote(num_cpus=0, resources={HEAD: 0.001})(worker_types).remote())
        return cls(head["NodeID"], [_nodes(resources, count) for resources, count in types])

    def drivers_node(self) -> dict[str, float]:
        """The resource that places an actor beside the driver, and so beside the study's folder."""
        on_head = ray.get_runtime_context().get_node_id() == self.head_id
        return {HEAD if on_head else f"node:{ray.util.get_node_ip_address()}": 0.001}

    def present(self) -> list[Nodes]:
        return self.fixed or [_nodes(node["Resources"]) for node in ray.nodes() if node["Alive"]]

    def largest(self, present: list[Nodes]) -> list[Nodes]:
        return [*(nodes for nodes in present if nodes.is_head), *self.launchable] if self.launchable else present


def worker_types() -> list[tuple[dict[str, float], int]]:
    """Each type's resources, and the most nodes of it. Empty for a cluster of fixed size.

    Ray does not publish that, so this runs on the head and reads the autoscaler's own configuration.
    """
    config = _from_monitor() or _from_kuberay()
    return types_in(config) if config else []


def types_in(config: dict[str, Any]) -> list[tuple[dict[str, float], int]]:
    most = config["max_workers"]
    counted = (
        (kind.get("resources", {}), min(kind.get("max_workers", 0 if name == config["head_node_type"] else most), most))
        for name, kind in config["available_node_types"].items()
    )
    return [(resources, count) for resources, count in counted if count]


def _from_monitor() -> dict[str, Any] | None:
    """`ray up` and `ray start --autoscaling-config` name the file to the head's monitor process."""
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        if ours in (arguments := process.info["cmdline"] or []):
            for name, _, path in (argument.partition("=") for argument in arguments):
                if name == "--autoscaling-config":
                    return yaml.safe_load(Path(process.cwd(), os.path.expanduser(path)).read_text())
    return None


def _from_kuberay() -> dict[str, Any] | None:
    if not ("RAY_CLUSTER_NAME" in os.environ and _NAMESPACE.exists()):
        return None
    return kuberay_config(os.environ["RAY_CLUSTER_NAME"], _NAMESPACE.read_text())
