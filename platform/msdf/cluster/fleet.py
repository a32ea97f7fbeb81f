"""Keeps as many slots as there are trials to run and nodes to hold them. Each slot is one long-lived TorchTrainer."""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray

from msdf.cluster import nodes
from msdf.cluster.mailbox import Mailbox
from msdf.cluster.trainer import SlotTrainer
from msdf.study.capacity import Slot, training_nodes

log = logging.getLogger(__name__)

_TICK_S = 0.25
_FAILED_STARTS_TO_GIVE_UP = 4
_GRACE_S = 15


@ray.remote(max_retries=0)
def _knock() -> None:
    """Does nothing. While it waits for resources it is the autoscaler's demand, far lighter than a waiting trainer."""


def _last_line(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if "OutOfMemory" in line or "low on memory" in line]
    return (named or lines or [type(error).__name__])[-1].strip()


class Fleet:
    def __init__(
        self,
        slot: Slot,
        slots_wanted: Callable[[], int],
        worker_config: dict[str, Any],
        stall_minutes: float,
        scratch: str,
        private: bool,
        stop: threading.Event,
    ) -> None:
        self.slot, self.slots_wanted, self.stall_minutes = slot, slots_wanted, stall_minutes
        self.scratch, self.private, self.stop = scratch, private, stop
        self.mailbox_name = f"msdf-{uuid.uuid4().hex}"
        on_head: Any = ray.remote(num_cpus=0, resources={nodes.HEAD: 0.001})(Mailbox)
        self.mailbox = on_head.options(name=self.mailbox_name, max_concurrency=10_000).remote()
        self.worker_config = worker_config | {"mailbox": self.mailbox}
        self.status: dict[int, dict[str, Any]] = {}
        self.fatal: str | None = None
        self.closing = threading.Event()
        self._trainers: dict[int, threading.Thread] = {}
        self._numbers = itertools.count()
        self._announced: set[int] = set()
        self._failed_starts = 0
        self._knocks: list[Any] = []
        self._supervisor = threading.Thread(target=self._supervise, name="msdf-fleet", daemon=True)
        self._supervisor.start()

    @property
    def size(self) -> int:
        """Slots that are up or starting."""
        return len(self._trainers)

    def close(self) -> None:
        """In a cluster that outlives the study, also see the trainers out, which frees their nodes."""
        self.closing.set()
        self._supervisor.join(_GRACE_S)
        deadline = time.monotonic() + (0 if self.private or self.stop.is_set() else _GRACE_S)
        for trainer in self._trainers.values():
            trainer.join(max(deadline - time.monotonic(), 0))

    def _supervise(self) -> None:
        try:
            while not (self.stop.is_set() or self.fatal):
                self._adjust()
                if self.closing.wait(_TICK_S):
                    break
        except Exception as error:
            log.exception("The fleet's supervisor failed")
            self.fatal = _last_line(error)
        finally:
            self.closing.set()
            self._knock(0, None)
            self._kill(ray.get(self.mailbox.close.remote()))

    def _adjust(self) -> None:
        wanted, largest = self.slots_wanted(), training_nodes(nodes.largest())
        off_head = not any(kind.is_head for kind in largest)
        selector = {"ray.io/node-id": f"!{nodes.head_id()}"} if off_head else None
        room = self.slot.count_on([kind for kind in nodes.present() if not (off_head and kind.is_head)])
        self._trainers = {number: trainer for number, trainer in self._trainers.items() if trainer.is_alive()}
        for number in itertools.islice(self._numbers, max(min(wanted, room) - self.size, 0)):
            self._trainers[number] = threading.Thread(target=self._train, args=(number, selector), daemon=True)
            self._trainers[number].start()

        reply = self.mailbox.status.remote(wanted)
        if not ray.wait([reply], timeout=1)[0]:
            return  # the mailbox is still starting
        self.status = ray.get(reply)
        self._announced.update(self.status)
        for number, slot in self.status.items():
            if slot["silent_s"] > 60 * self.stall_minutes:
                error = f"Hung: no progress for {self.stall_minutes:g} minutes (recovery.stall_minutes)"
                self._kill(ray.get(self.mailbox.drop.remote(number, {"kind": "failed", "error": error})))
        if len(self.status) == self.size:  # else a knock would take the place meant for a starting slot, and return
            missing = min(wanted, self.slot.count_on(largest)) - self.size if room <= self.size else 0
            self._knock(max(missing, 0) * self.slot.workers, selector)

    def _knock(self, count: int, selector: dict[str, str] | None) -> None:
        self._knocks = ray.wait(self._knocks, num_returns=len(self._knocks), timeout=0)[1] if self._knocks else []
        while len(self._knocks) > count:
            ray.cancel(self._knocks.pop())
        if len(self._knocks) < count:
            knock = _knock.options(num_cpus=self.slot.cpus, num_gpus=self.slot.gpus, label_selector=selector)
            self._knocks += [knock.remote() for _ in range(count - len(self._knocks))]

    def _kill(self, workers: list[bytes]) -> None:
        for worker in workers:
            ray.kill(ray.cloudpickle.loads(worker))

    def _train(self, number: int, selector: dict[str, str] | None) -> None:
        try:
            SlotTrainer(number, self.slot, self.worker_config, selector, self.scratch, self.private).fit()
        except Exception as error:
            if self.closing.is_set():
                return
            log.warning("Slot %d ended: %s", number, error)
            self.mailbox.drop.remote(number, {"kind": "lost", "error": _last_line(error)})
            if number in self._announced:
                self._failed_starts = 0
            elif "timed out" not in str(error):  # on a shared cluster, waiting one's turn is no fault
                self._failed_starts += 1
                if self._failed_starts >= _FAILED_STARTS_TO_GIVE_UP + self.size:
                    self.fatal = f"The workers cannot start: {_last_line(error)}"
