"""Keeps as many slots as there are trials to run and nodes to hold them. Each slot is one long-lived TorchTrainer."""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import ray

from msdf.errors import UserError
from msdf.runtime import HEAD
from msdf.runtime.demand import Demand
from msdf.runtime.mailbox import Mailbox, Parts
from msdf.runtime.nodes import Cluster
from msdf.runtime.trainer import Site, SlotTrainer
from msdf.search.capacity import training_nodes

log = logging.getLogger(__name__)

_TICK_S = 0.25
_FAILED_STARTS_TO_GIVE_UP = 4
_GRACE_S = 15


def _cause(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "OutOfMemory" in line or "low on memory" in line]
    return (telling or lines or [type(error).__name__])[-1][:500]


class Fleet:
    def __init__(
        self, site: Site, cluster: Cluster, slots_wanted: Callable[[], int], stall_minutes: float, stop: threading.Event
    ) -> None:
        self.slot, self.cluster, self.slots_wanted = site.slot, cluster, slots_wanted
        self.stall_minutes, self.stop = stall_minutes, stop
        self.mailbox_name = f"msdf-{uuid.uuid4().hex}"
        on_head: Any = ray.remote(num_cpus=0, resources={HEAD: 0.001})(Mailbox)
        self.mailbox = on_head.options(name=self.mailbox_name, max_concurrency=10_000).remote()
        self.site = replace(site, worker_config=site.worker_config | {"mailbox": self.mailbox})
        self.status: dict[int, dict[str, Any]] = {}
        self.fatal: str | None = None
        self.closing, self.broken = threading.Event(), threading.Event()
        self._trainers: dict[int, threading.Thread] = {}
        self._on_head: set[int] = set()
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._demand = Demand(site.slot)
        self._supervisor = threading.Thread(target=self._supervise, name="msdf-fleet", daemon=True)
        self._supervisor.start()

    @property
    def size(self) -> int:
        """Slots that are up or starting."""
        return len(self._trainers)

    def fail(self, error: BaseException) -> None:
        self.fatal = f"Ray failed on the driver's node: {_cause(error)}"

    def watch(self, vital: list[psutil.Process]) -> None:
        """Ray does not tell a driver that its raylet has died: its calls wait for good, or it ends the driver."""

        def look() -> None:
            while not self.closing.wait(0.05):
                for process in vital:
                    if process.status() == psutil.STATUS_ZOMBIE:
                        self.fatal = f"Ray's {process.name()} was killed, perhaps for lack of memory"
                        self.site.leaving.set()
                        self.broken.set()
                        self.closing.set()

        threading.Thread(target=look, name="msdf-watch", daemon=True).start()

    def close(self, leaving: bool) -> None:
        """Ray frees what a job held when its driver leaves. One that stays connected has to see the trainers out."""
        self.closing.set()
        if leaving:
            self.site.leaving.set()
        deadline = time.monotonic() + _GRACE_S
        self._supervisor.join(_GRACE_S)
        for trainer in self._trainers.values():
            trainer.join(max(deadline - time.monotonic(), 0))
        if not leaving:
            ray.kill(self.mailbox)

    def _supervise(self) -> None:
        try:
            while not (self.stop.is_set() or self.fatal):
                self._adjust()
                if self.closing.wait(_TICK_S):
                    break
            self.closing.set()
            if self.broken.is_set():
                return
            self._demand.ask_for(0)
            self._kill(ray.get(self.mailbox.close.remote(), timeout=_GRACE_S))
        except Exception as error:
            log.exception("The fleet's supervisor failed")
            if not (self.closing.is_set() or self.stop.is_set()):
                self.fail(error)
            self.closing.set()

    def _adjust(self) -> None:
        wanted, present = self.slots_wanted(), self.cluster.present()
        largest = training_nodes(self.cluster.largest(present))
        off_head = not any(kind.is_head for kind in largest)
        selector = {"ray.io/node-id": f"!{self.cluster.head_id}"} if off_head else None
        room = self.slot.count_on([kind for kind in present if not (off_head and kind.is_head)])
        self._trainers = {number: trainer for number, trainer in self._trainers.items() if trainer.is_alive()}
        # A head trains only until its first worker joins.
        retiring = self._on_head & set(self._trainers) if off_head else set()
        for _ in range(min(wanted, room + len(retiring)) - self.size):
            self._start(selector)

        reply = self.mailbox.status.remote(wanted, retiring)
        if not ray.wait([reply], timeout=_TICK_S)[0]:
            return  # the mailbox is still starting
        self.status = ray.get(reply)
        for number, slot in self.status.items():
            if slot["silent_s"] > 60 * self.stall_minutes:
                error = f"Hung: no progress for {self.stall_minutes:g} minutes (recovery.stall_minutes)"
                self._kill(ray.get(self.mailbox.drop.remote(number, {"kind": "failed", "error": error})))
        if len(self.status) == self.size:  # else the demand could take the place meant for a slot that is starting
            self._demand.ask_for(min(wanted, self.slot.count_on(largest)) - max(self.size, room), selector)

    def _start(self, selector: dict[str, str] | None) -> None:
        self._demand.ask_for(0)
        number = next(self._numbers)
        if selector is None:
            self._on_head.add(number)
        self._trainers[number] = threading.Thread(
            target=self._train, args=(number, selector), name="msdf-slot", daemon=True
        )
        self._trainers[number].start()

    def _kill(self, slots: list[Parts]) -> None:
        for parts in slots:
            for worker in parts.workers:
                ray.kill(ray.cloudpickle.loads(worker))
            ray.util.remove_placement_group(parts.placement_group)

    def _train(self, number: int, selector: dict[str, str] | None) -> None:
        try:
            SlotTrainer(number, self.site, selector).fit()
        except Exception as error:
            causes = getattr(error, "worker_failures", {}).values()
            if refusal := next((cause for cause in causes if isinstance(cause, UserError)), None):
                self.fatal = str(refusal)
            elif not self.closing.is_set():
                log.warning("Slot %d ended: %s", number, error)
                self._note_loss(number, error)

    def _note_loss(self, number: int, error: Exception) -> None:
        self._kill(ray.get(self.mailbox.drop.remote(number, {"kind": "lost", "error": _cause(error)})))
        if ray.get(self.mailbox.came_up_since.remote(number)):
            self._failed_starts = 0
        elif "timed out" not in str(error):  # on a shared cluster, waiting one's turn is no fault
            self._failed_starts += 1
            if not self.status and self._failed_starts >= _FAILED_STARTS_TO_GIVE_UP + self.size:
                self.fatal = f"The workers cannot start: {_cause(error)}"
