"""Whether a job suits a cluster that does not exist yet. Reads the job file, and none of its data."""

import math
import os
import sys
from dataclasses import replace
from pathlib import PurePosixPath

from msdf.config.request import make_request, parse_overrides
from msdf.config.schema import Job, ResourcesConfig
from msdf.errors import UserError
from msdf.runtime.definition.outline import NodeType, Outline
from msdf.search.capacity import Nodes, Slot, size_slot, training_nodes

_WITHOUT_DATA = {"data.folder": None, "data.train": "(not read)"}


def job_file(arguments: list[str]) -> str | None:
    return arguments[0] if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])) else None


def read_job(arguments: list[str]) -> Job:
    file = job_file(arguments)
    return make_request(file, parse_overrides(arguments[1:] if file else arguments) | _WITHOUT_DATA).job


def check_storage(job: Job, volumes: list[str]) -> None:
    out = PurePosixPath(os.path.normpath(job.out or ""))
    if not (job.recovery.storage or any(map(out.is_relative_to, volumes))):
        place = f"under {' or '.join(volumes)}" if volumes else "on a persistent volume of the head"
        raise UserError(f"The study would be deleted with the head's pod. Give the entrypoint an `out` {place}.")


def describe_fit(resources: ResourcesConfig, outline: Outline) -> str:
    """Raises if no node can hold a trial."""
    possible = [node for node in outline.node_types if node.is_head or (node.most and outline.most_workers)]
    cluster = [_nodes(node, outline.most_workers) for node in possible]
    training = training_nodes(cluster)
    for node, nodes in zip(possible, cluster, strict=True):
        if nodes in training and not node.is_sized:
            return f"not known offline: give node type '{node.name}' its resources, such as {{CPU: 4, GPU: 1}}"
    # On CPUs, the number of trials worth running at once depends on the command and the data. This is the most.
    slot = size_slot(resources, cluster, useful=sys.maxsize)
    room = slot.count_on(_best_mix(slot, training, outline.most_workers))
    if not room:
        raise UserError(f"A trial needs {slot}, and max_workers ({outline.most_workers}) allows too few nodes for it.")
    at_once = room if resources.concurrent_trials == "auto" else min(room, resources.concurrent_trials)
    text = f"up to {at_once} at once, each on {slot}"
    if resources.concurrent_trials not in ("auto", at_once):
        text += f"; resources.concurrent_trials asks for {resources.concurrent_trials}"
    if not slot.gpus and resources.cpus_per_worker == resources.concurrent_trials == "auto":
        text += "; a study that runs fewer at once gives each more CPUs"
    return text


def _nodes(node: NodeType, most_workers: int) -> Nodes:
    count = 1 if node.is_head else min(node.most, most_workers)
    return Nodes(node.resources.get("CPU", 0), node.resources.get("GPU", 0), math.inf, count, node.is_head)


def _best_mix(slot: Slot, training: list[Nodes], most_workers: int) -> list[Nodes]:
    """The cluster's own limit on workers can be below the sum of its node types' limits."""
    mix = []
    for nodes in sorted(training, key=lambda nodes: -slot.workers_on(replace(nodes, count=1))):
        mix.append(nodes if nodes.is_head else replace(nodes, count=min(nodes.count, most_workers)))
        most_workers -= 0 if nodes.is_head else mix[-1].count
    return mix
