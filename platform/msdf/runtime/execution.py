"""Runs a study's trials on Ray."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from msdf.environment import variables
from msdf.errors import UserError
from msdf.runtime import trainer
from msdf.runtime.fleet import Fleet
from msdf.runtime.nodes import Cluster, this_machine
from msdf.runtime.scheduling import schedule
from msdf.runtime.session import connected, is_embedded
from msdf.search.capacity import Nodes, Slot, size_slot
from msdf.search.controller import Controller
from msdf.search.plan import Plan


def _slot_for(plan: Plan, cluster: list[Nodes]) -> Slot:
    return size_slot(plan.job.resources, cluster, plan.searcher.useful_slots(), plan.worker_memory)


def check_resources(plan: Plan) -> None:
    """Of this machine, before Ray starts. A cluster's are checked on joining it."""
    if is_embedded(plan.job.resources.address):
        _slot_for(plan, this_machine())


class Execution:
    def __init__(self, controller: Controller, fleet: Fleet, most_slots: int) -> None:
        self.controller, self.fleet, self.most_slots = controller, fleet, most_slots

    def run(self) -> None:
        try:
            schedule(self.controller, self.fleet, self.most_slots)
        except ray.exceptions.RayError as error:  # such as the mailbox, killed on a head that is out of memory
            self.fleet.fail(error)
        if self.fleet.fatal:
            raise UserError(f"{self.fleet.fatal}. Nothing is lost: the same command goes on from here.")


@contextmanager
def starting(plan: Plan, controller: Controller, stop: threading.Event) -> Iterator[Execution]:
    """Slots start in the background, so the caller can do other work before it calls `run`."""
    resources, callers_connection = plan.job.resources, ray.is_initialized()
    machine = this_machine() if is_embedded(resources.address) else None
    with (
        tempfile.TemporaryDirectory(prefix="msdf-", ignore_cleanup_errors=True) as scratch,
        connected(resources.address) as vital,
        variables(trainer.SETTINGS),
    ):
        cluster = Cluster.embedded(machine) if machine else Cluster.joined()
        slot = _slot_for(plan, cluster.largest(cluster.present()))
        most = plan.searcher.budget if resources.concurrent_trials == "auto" else resources.concurrent_trials
        controller.worker_settings = {
            "resources.workers_per_trial": slot.workers,
            "resources.cpus_per_worker": slot.cpus,
        }
        worker_config = {
            "inputs": {name: ray.put(view.inputs()) for name, view in plan.tokenized.encoders.items()},
            "head_sources": plan.head_sources,
            "pretend_gpus": os.environ.get("MSDF_PRETEND_GPUS") == "1",
        }
        site = trainer.Site(slot, worker_config, scratch, private=machine is not None)
        fleet = Fleet(site, cluster, lambda: min(controller.wanted, most), plan.job.recovery.stall_minutes, stop)
        fleet.watch(vital)
        try:
            yield Execution(controller, fleet, most)
        finally:
            fleet.close(leaving=not callers_connection)
