"""The pool of warm worker groups. Each is one long-lived Ray Train run, lent to one Tune trial at a time.

The pool is an actor that holds nothing of worth: if it dies, its groups die too, and Ray starts it afresh.
"""

import asyncio
import gc
import itertools
import logging
import random
import re
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

from msdf.errors import TrialFailed, UserError, WorkerLost
from msdf.runtime.nodes import Cluster, GroupSize, training_nodes
from msdf.runtime.ray_private import WithoutIdleHelpers

log = logging.getLogger(__name__)

SETTINGS = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}
_LONGEST_WAIT_S = 20  # while rank 0 waits for a call, the others wait in a collective, which must not time out
_LONGEST_TICK_S = 2.0  # a longer gap between updates means that the machine was frozen, workers too
_FAILED_STARTS_TO_GIVE_UP = 4
_MARKS = 10_000
_DEMAND = "msdf-demand-"


@dataclass(frozen=True)
class PoolConfig:
    size: GroupSize
    cluster: Cluster
    worker: dict[str, Any]  # for `worker.serve`
    scratch: str
    stall_minutes: float
    # Train does not say which placement group is whose, and leaves it behind if its controller is killed. So each
    # group books a number of bytes of memory by which it is known: this one, plus less than _MARKS.
    first_mark: int = field(default_factory=lambda: _MARKS * random.SystemRandom().randrange(1, 100))


@dataclass
class _Group:
    on_head: bool
    device: str | None = None  # once it is up
    trial: int | None = None
    calls: asyncio.Queue[tuple[str, tuple[Any, ...]]] = field(default_factory=asyncio.Queue)
    reply: asyncio.Future[Any] | None = None  # while it works on a call
    method: str = ""
    share_done: float = 0.0
    silent_s: float = 0.0
    ending: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerPool:
    def __init__(self, config: PoolConfig) -> None:
        self.config, self.groups = config, dict[int, _Group]()
        self._marks = itertools.count(random.randrange(_MARKS))
        self._trainers: list[threading.Thread] = []
        self._demand: list[PlacementGroup] = []
        self._waiting: dict[int, asyncio.Future[None]] = {}  # trials without a group, in their order of coming
        self._ended: set[int] = set()
        self._fatal: str | None = None
        self._failed_starts, self._updated, self._closed = 0, time.monotonic(), False
        self._remove_placement_groups(range(config.first_mark, config.first_mark + _MARKS))  # of a pool that died

    # Called by Tune's trials and the driver.

    async def call(self, trial: int, method: str, *arguments: Any) -> Any:
        """One of `Worker`'s methods, on the trial's group. `start` first waits for a free one."""
        if method == "start" and not (self._closed or trial in self._ended):
            await self.release(trial)
            self._waiting[trial] = lent = asyncio.get_running_loop().create_future()
            self._lend()
            await lent
        group = next((group for group in self.groups.values() if group.trial == trial), None)
        if group is None or group.reply:
            raise WorkerLost("Its worker group has gone")
        if self._closed and method == "advance" and group.method in ("start", "checkpoint"):
            group.trial = None
            raise WorkerLost("The study is stopping, and the trial has nothing unsaved")
        group.reply, group.method, group.silent_s = asyncio.get_running_loop().create_future(), method, 0.0
        group.calls.put_nowait((method, arguments))
        return await group.reply

    async def release(self, trial: int, for_good: bool = False) -> None:
        self._ended |= {trial} if for_good else set()
        if waiting := self._waiting.pop(trial, None):
            waiting.set_result(None)
        for mark, group in list(self.groups.items()):
            if group.trial == trial:
                group.trial, group.share_done = None, 0.0
                if group.reply and group.method == "advance":  # which may take hours, for nobody
                    await self.end_group(mark, WorkerLost("Its Tune trial has gone"))
        self._lend()

    async def update(self, wanted: int, inputs: dict[str, Any]) -> dict[str, Any]:
        """Grow or shrink towards that many groups, end those that hang, and say how things stand.

        `inputs` are object references, which Ray does not keep for the constructor of an actor that restarts.
        """
        self.config.worker["inputs"] = inputs
        before, self._updated = self._updated, time.monotonic()
        for mark, group in list(self.groups.items()):
            group.silent_s += min(self._updated - before, _LONGEST_TICK_S) if group.reply else 0
            if group.silent_s > 60 * (minutes := self.config.stall_minutes):
                hung = TrialFailed(f"Hung: no progress for {minutes:g} minutes (recovery.stall_minutes)")
                await self.end_group(mark, hung)
        if not (self._closed or self._fatal):
            await self._resize(wanted)
        groups = [{key: getattr(g, key) for key in ("trial", "device", "share_done")} for g in self.groups.values()]
        return {"groups": groups, "fatal": self._fatal}

    async def wind_down(self) -> None:
        """No more trials start, and those under way give up their groups once they have written a checkpoint."""
        self._closed = True
        for trial in list(self._waiting):
            await self.release(trial)
        self._ask_for_nodes(0, None)
        for mark, group in list(self.groups.items()):
            group.ending.set()
            if group.reply and group.method == "start":
                await self.end_group(mark, WorkerLost("The study is stopping"))

    async def close(self, wait_s: float = 0) -> None:
        """Only a trainer that ends by itself withdraws its request for nodes and stops its helpers."""
        await self.wind_down()
        for mark in list(self.groups):
            await self.end_group(mark, WorkerLost("The study has ended"))
        deadline = time.monotonic() + wait_s
        while any(trainer.is_alive() for trainer in self._trainers) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        self._remove_placement_groups(range(self.config.first_mark, self.config.first_mark + _MARKS))

    # Called by workers and their trainers.

    async def next_call(self, mark: int, device: str, reply: Any) -> tuple[str | None, tuple[Any, ...]] | None:
        """Takes the reply to the last call. Gives the next one, an empty one after a while, or None to exit."""
        if (group := self.groups.get(mark)) is None:
            return None
        if group.device is None:
            group.device, self._failed_starts = device, 0
        if reply is not None:
            _answer(group, reply)
        self._lend()
        with suppress(TimeoutError):
            return await asyncio.wait_for(group.calls.get(), _LONGEST_WAIT_S)
        return None, ()

    async def heartbeat(self, mark: int, share_done: float) -> None:
        if group := self.groups.get(mark):
            group.share_done, group.silent_s = share_done, 0.0

    async def wait_for_ending(self, mark: int) -> None:
        if group := self.groups.get(mark):
            await group.ending.wait()

    async def end_group(self, mark: int, cause: Exception) -> None:
        """Ray kills the workers of a placement group that is removed."""
        if group := self.groups.pop(mark, None):
            group.ending.set()
            _answer(group, cause)
        self._remove_placement_groups([mark])

    async def group_failed(self, mark: int, cause: str, is_mistake: bool) -> None:
        if group := self.groups.get(mark):
            log.warning("A worker group ended: %s", cause)
            # On a shared cluster, waiting one's turn is no fault.
            self._failed_starts += group.device is None and "timed out" not in cause
            hopeless = self._failed_starts >= _FAILED_STARTS_TO_GIVE_UP + len(self.groups) - 1
            if is_mistake:
                self._fatal = cause
            elif hopeless and not any(each.device for each in self.groups.values()):
                self._fatal = f"The workers cannot start: {cause}"
        await self.end_group(mark, WorkerLost(cause))

    def _lend(self) -> None:
        for group in self.groups.values():
            if self._waiting and group.device and group.trial is None and not group.reply:
                group.trial = next(iter(self._waiting))
                self._waiting.pop(group.trial).set_result(None)

    async def _resize(self, wanted: int) -> None:
        size, cluster = self.config.size, self.config.cluster
        present = cluster.present()
        largest = training_nodes(cluster.largest(present))
        off_head = not any(nodes.is_head for nodes in largest)  # a head trains only until its first worker joins
        selector = {"ray.io/node-id": f"!{cluster.head_id}"} if off_head else None
        room = size.count_on([nodes for nodes in present if not (off_head and nodes.is_head)])
        for mark, group in list(self.groups.items()):
            is_spare = sum(bool(each.device) for each in self.groups.values()) > wanted or (off_head and group.on_head)
            if group.device and group.trial is None and is_spare:
                await self.end_group(mark, WorkerLost("Its worker group was no longer needed"))
        for _ in range(min(wanted, room + off_head * sum(g.on_head for g in self.groups.values())) - len(self.groups)):
            self._ask_for_nodes(0, None)  # or the demand could take the place that is meant for the new group
            self._start_group(selector)
        if all(group.device for group in self.groups.values()):
            self._ask_for_nodes(min(wanted, size.count_on(largest)) - max(len(self.groups), room), selector)

    def _ask_for_nodes(self, groups: int, selector: dict[str, str] | None) -> None:
        """The autoscaler sees a pending placement group as demand, and it needs no process."""
        while len(self._demand) > max(groups, 0):
            ray.util.remove_placement_group(self._demand.pop())
        size = self.config.size
        while len(self._demand) < groups:
            # Marked by name, as a booking of memory would rule out the node types that declare none.
            name = f"{_DEMAND}{self.config.first_mark}-{uuid.uuid4().hex}"
            bundles, selectors = [size.resources] * size.workers, [selector] * size.workers if selector else None
            self._demand.append(ray.util.placement_group(bundles, name=name, bundle_label_selector=selectors))

    def _start_group(self, selector: dict[str, str] | None) -> None:
        mark = self.config.first_mark + 1 + next(self._marks) % (_MARKS - 1)
        self.groups[mark] = _Group(on_head=selector is None)
        arguments = (ray.get_runtime_context().current_actor, mark, self.config, selector)
        self._trainers = [trainer for trainer in self._trainers if trainer.is_alive()]
        self._trainers.append(threading.Thread(target=_train, args=arguments, daemon=True))
        self._trainers[-1].start()

    def _remove_placement_groups(self, marks: Any) -> None:
        job = ray.get_runtime_context().get_job_id()
        for key, each in ray.util.placement_group_table().items():
            demand = re.match(rf"{_DEMAND}(\d+)-", each["name"])
            mark = int(demand[1]) if demand else each["bundles"][0].get("memory")
            if each["state"] != "REMOVED" and key.endswith(job) and mark in marks:
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def _answer(group: _Group, reply: Any) -> None:
    future, group.reply = group.reply, None
    if future:
        future.set_exception(reply) if isinstance(reply, Exception) else future.set_result(reply)


def _train(pool: Any, mark: int, config: PoolConfig, selector: dict[str, str] | None) -> None:
    size, watcher = config.size, _Watcher(pool, mark)
    try:
        backend: BackendConfig = _NoRendezvous()
        if size.workers > 1 and not config.worker["rendezvous"]:
            from ray.train.torch import TorchConfig

            backend = TorchConfig()
        _Trainer(
            _train_loop,
            train_loop_config=config.worker | {"pool": pool, "mark": mark, "cpus": size.cpus, "gpus": size.gpus},
            backend_config=backend,
            scaling_config=ScalingConfig(
                num_workers=size.workers,
                use_gpu=size.gpus > 0,
                resources_per_worker=size.resources | {"memory": mark},
                label_selector=selector,
            ),
            run_config=RunConfig(  # type: ignore[arg-type]
                name=f"group-{mark}",
                storage_path=config.scratch,
                failure_config=FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0),
                callbacks=[watcher],
            ),
        ).fit()
    except Exception as error:
        watcher.after_exception(None, getattr(error, "worker_failures", None) or {0: error})


def _train_loop(config: dict[str, Any]) -> None:
    gc.disable()  # the imports make a million objects, and no garbage
    from msdf.runtime.worker import serve  # with torch, which only workers need

    context = ray.train.get_context()
    serve(config["pool"], config["mark"], config, context.get_world_rank(), context.get_world_size())


class _Trainer(WithoutIdleHelpers, DataParallelTrainer):
    pass


class _Watcher(ray.train.UserCallback):
    """Tells the pool of a failure at once. Train takes seconds more to shut down and raise it."""

    def __init__(self, pool: Any, mark: int) -> None:
        self.pool, self.mark = pool, mark

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = sorted(worker_exceptions.values(), key=lambda error: not isinstance(error, UserError))
        lines = [line.strip() for error in reversed(errors) for line in str(error).splitlines() if line.strip()]
        telling = [line for line in lines if "OutOfMemory" in line or "low on memory" in line]
        cause = (telling or lines or [type(errors[0]).__name__])[-1][:500]
        self.pool.group_failed.remote(self.mark, cause, isinstance(errors[0], UserError))


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


class _NoRendezvous(BackendConfig):
    """In place of TorchConfig, whose rendezvous store listens on every interface."""

    backend = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices
