"""`msdf cluster check`: gathers a cluster file's faults and says what the cluster would run. Contacts nothing."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from msdf.config.documents import JOBS, locate
from msdf.config.request import make_request, parse_overrides
from msdf.config.schema import Job, ResourcesConfig
from msdf.errors import UserError
from msdf.runtime.cluster_file import NodeType, Outline, read_cluster_file
from msdf.runtime.nodes import GroupSize, Nodes, size_group, training_nodes

_WITHOUT_DATA = {"data.folder": None, "data.train": "(not read)"}


def check_cluster(file: str, arguments: list[str]) -> list[tuple[str, str]]:
    """The rows to print. Raises one UserError that lists every fault."""
    outline = read_cluster_file(Path(file).expanduser())
    node_faults = [fault for node in outline.node_types for fault in node.faults()]
    faults, job_rows = outline.faults + node_faults, []
    if outline.node_types:
        job_rows = _job_rows(outline, arguments, faults, can_size=not node_faults)
    if faults := list(dict.fromkeys(faults)):
        listed = "".join(f"\n  - {fault}" for fault in faults)
        raise UserError(f"{file} has {len(faults)} fault{'s' * (len(faults) > 1)}:{listed}")

    blanks = " and ".join(outline.blanks)
    verdict = f"no fault found, but not ready: replace {blanks}" if blanks else "no fault found"
    return [
        ("cluster", outline.title),
        *(("head" if node.is_head else "workers", _describe(node, outline)) for node in outline.node_types),
        *job_rows,
        ("verdict", f"{verdict} (checked offline)"),
    ]


@contextmanager
def _noted(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        faults.append(str(error))


def _job_rows(outline: Outline, arguments: list[str], faults: list[str], can_size: bool) -> list[tuple[str, str]]:
    """A job file on the command line replaces the RayJob's own job; settings alone are added to it."""
    own, rows = outline.job, []
    if file := _job_file(own):
        try:
            locate(file, JOBS, "job file")
        except UserError:
            own = own[1:]
            rows.append(("note", f"the entrypoint's job file, {file}, is not on this machine and was not read"))
    if outline.volumes is not None and not rows:
        with _noted(faults):
            _check_storage(_read_job(own), outline.volumes)
    chosen = arguments if _job_file(arguments) else own + arguments
    with _noted(faults):
        job = _read_job(chosen)
        rows.append(("job", _job_file(chosen) or "no job file"))
        if can_size:
            rows.append(("trials", _describe_fit(job.resources, outline)))
    return rows


def _describe(node: NodeType, outline: Outline) -> str:
    has = ", ".join(f"{node.resources[key]} {key}" for key in ("CPU", "GPU") if node.resources.get(key))
    size = (has or "no CPU for trials") if node.is_sized else "size not given"
    if node.is_head:
        return size
    idle = f", removed after {node.idle_s / 60:g} idle minutes" if node.idle_s and node.least < node.most else ""
    return f"{node.name}: {node.least} to {min(node.most, outline.most_workers)} nodes ({size}){idle}"


def _job_file(arguments: list[str]) -> str | None:
    return arguments[0] if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])) else None


def _read_job(arguments: list[str]) -> Job:
    file = _job_file(arguments)
    return make_request(file, parse_overrides(arguments[1:] if file else arguments) | _WITHOUT_DATA).job


def _check_storage(job: Job, volumes: list[str]) -> None:
    out = PurePosixPath(os.path.normpath(job.out or ""))
    if not (job.recovery.storage or any(map(out.is_relative_to, volumes))):
        place = f"under {' or '.join(volumes)}" if volumes else "on a persistent volume of the head"
        raise UserError(f"The study would be deleted with the head's pod. Give the entrypoint an `out` {place}.")


def _describe_fit(resources: ResourcesConfig, outline: Outline) -> str:
    """Raises if no node can hold a trial."""
    possible = [node for node in outline.node_types if node.is_head or (node.most and outline.most_workers)]
    cluster = [_nodes(node, outline.most_workers) for node in possible]
    training = training_nodes(cluster)
    for node, nodes in zip(possible, cluster, strict=True):
        if nodes in training and not node.is_sized:
            return f"not known offline: give node type '{node.name}' its resources, such as {{CPU: 4, GPU: 1}}"
    # On CPUs, the number of trials worth running at once depends on the command and the data. This is the most.
    group = size_group(resources, cluster, useful=sys.maxsize)
    room = group.count_on(_best_mix(group, training, outline.most_workers))
    if not room:
        raise UserError(f"A trial needs {group}, and max_workers ({outline.most_workers}) allows too few nodes for it.")
    at_once = room if resources.concurrent_trials == "auto" else min(room, resources.concurrent_trials)
    text = f"up to {at_once} at once, each on {group}"
    if resources.concurrent_trials not in ("auto", at_once):
        text += f"; resources.concurrent_trials asks for {resources.concurrent_trials}"
    if not group.gpus and resources.cpus_per_worker == resources.concurrent_trials == "auto":
        text += "; a study that runs fewer at once gives each more CPUs"
    return text


def _nodes(node: NodeType, most_workers: int) -> Nodes:
    count = 1 if node.is_head else min(node.most, most_workers)
    return Nodes(node.resources.get("CPU", 0), node.resources.get("GPU", 0), math.inf, count, node.is_head)


def _best_mix(group: GroupSize, training: list[Nodes], most_workers: int) -> list[Nodes]:
    """The cluster's own limit on workers can be below the sum of its node types' limits."""
    mix = []
    for nodes in sorted(training, key=lambda nodes: -group.workers_on(replace(nodes, count=1))):
        mix.append(nodes if nodes.is_head else replace(nodes, count=min(nodes.count, most_workers)))
        most_workers -= 0 if nodes.is_head else mix[-1].count
    return mix
