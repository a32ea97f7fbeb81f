"""How big a slot is and how many fit. A slot is the workers of one trial, kept warm from trial to trial."""

import math
from dataclasses import dataclass

from msdf.config.schema import ResourcesConfig
from msdf.errors import UserError

_CPUS_FOR_A_GPU = 4


@dataclass(frozen=True)
class Nodes:
    """Nodes of one kind."""

    cpus: float
    gpus: float
    memory: float  # bytes; infinite where unknown
    count: int
    is_head: bool = False


@dataclass(frozen=True)
class Slot:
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


def size_slot(config: ResourcesConfig, largest: list[Nodes], useful: int, worker_memory: float = 0) -> Slot:
    """The slot for a cluster at its largest. On CPUs, at most `useful` trials share all the cores."""
    cluster, workers = training_nodes(largest), config.workers_per_trial
    gpus = float(any(nodes.gpus for nodes in cluster)) if config.gpus_per_worker == "auto" else config.gpus_per_worker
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
        asked = useful if config.concurrent_trials == "auto" else config.concurrent_trials
        slots = max(min(asked, Slot(workers, 1, 0, memory).count_on(cluster)), 1)
        sizes = range(int(max(nodes.cpus for nodes in cluster)), 0, -1)
        cpus = next((size for size in sizes if Slot(workers, size, 0, memory).count_on(cluster) >= slots), 1)
    slot = Slot(workers, cpus, gpus, memory)
    if not slot.count_on(cluster):
        kinds = "; ".join(f"{nodes.count} x ({nodes.cpus:g} CPUs, {nodes.gpus:g} GPUs)" for nodes in cluster)
        raise UserError(f"A trial needs {slot}, and the nodes that can train do not hold that: {kinds}.")
    return slot
