"""A slot's TorchTrainer, without the parts of Ray Train that a slot never uses.

Each such part is a process that takes over a second and 200 MB to start. Leaving them out reaches into Ray Train's
internals, which is why pyproject.toml holds Ray to one minor version.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from msdf.runtime.trainer_parts import NoBarrier, NoCoordinator, NoDatasets, NoStore
from msdf.runtime.worker import serve
from msdf.search.capacity import Slot

SETTINGS = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


class Abandoned(Exception):
    """The driver is leaving the cluster, which ends the slot."""


@dataclass(frozen=True)
class Site:
    """What all of a study's slots share."""

    slot: Slot
    worker_config: dict[str, Any]
    scratch: str
    private: bool
    leaving: threading.Event = field(default_factory=threading.Event)


class SlotTrainer(TorchTrainer):
    def __init__(self, number: int, site: Site, selector: dict[str, str] | None) -> None:
        self._site, slot = site, site.slot
        rendezvous = f"file://{site.scratch}/team-{number}" if site.private and slot.workers > 1 else None
        own = {"slot": number, "cpus": slot.cpus, "gpus": slot.gpus, "rendezvous": rendezvous}
        super().__init__(
            serve,
            train_loop_config=site.worker_config | own,
            torch_config=NoStore() if site.private or slot.workers == 1 else None,  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=slot.workers,
                use_gpu=slot.gpus > 0,
                resources_per_worker=slot.resources,
                label_selector=selector,
            ),
            run_config=RunConfig(
                name=f"slot-{number}",
                storage_path=site.scratch,
                # The fleet replaces a slot that fails, once it has told the driver.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            ),
        )

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner needs a dashboard, and without one stays for good. The fleet frees a lost slot's bundles itself.
        unused = (DatasetsCallback, WorkingDirectorySetupCallback, PlacementGroupCleanerCallback)
        kept = [each for each in super()._create_default_callbacks() if not isinstance(each, unused)]
        return [*kept, NoDatasets(), NoBarrier()]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """Train's own waits without end, and a thread inside Ray during `ray.shutdown` can crash or restart it."""
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        settings = get_env_vars_to_propagate() | {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"}
        actor: Any = ray.remote(num_cpus=0, label_selector=here, runtime_env={"env_vars": settings})(TrainController)
        arguments["scaling_policy"] = NoCoordinator(arguments["scaling_policy"].scaling_config)
        controller = actor.remote(**arguments)
        running = controller.run.remote()
        while not ray.wait([running], timeout=0.1)[0]:
            if self._site.leaving.is_set():
                raise Abandoned
        ray.get(running)
        return ray.get(controller.get_result.remote())
