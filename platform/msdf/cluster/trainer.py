"""A slot's TorchTrainer, without the parts of Ray Train that a slot never uses.

Each such part is a process that takes over a second and 200 MB to start. Leaving them out reaches into Ray Train's
callbacks, which is why pyproject.toml holds Ray to one minor version.
"""

from typing import TYPE_CHECKING, Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2.torch.torch_trainer import TorchTrainer

from msdf.cluster.worker import serve

if TYPE_CHECKING:
    from msdf.study.capacity import Slot

SETTINGS = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_METRICS_ENABLED": "0"}


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


class _NoStore(BackendConfig):
    """In place of TorchConfig, whose rendezvous store listens on every interface."""

    backend = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class SlotTrainer(TorchTrainer):
    def __init__(
        self,
        number: int,
        slot: "Slot",
        config: dict[str, Any],
        selector: dict[str, str] | None,
        scratch: str,
        private: bool,
    ) -> None:
        # The cleaner needs the dashboard, and a private cluster has none; nor does it outlive its driver.
        self._unused = (DatasetsCallback, PlacementGroupCleanerCallback) if private else (DatasetsCallback,)
        rendezvous = f"file://{scratch}/team-{number}" if private and slot.workers > 1 else None
        super().__init__(
            serve,
            train_loop_config=config | {"slot": number, "cpus": slot.cpus, "gpus": slot.gpus, "rendezvous": rendezvous},
            torch_config=_NoStore() if private or slot.workers == 1 else None,  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=slot.workers,
                use_gpu=slot.gpus > 0,
                resources_per_worker={"CPU": slot.cpus} | ({"GPU": slot.gpus} if slot.gpus else {}),
                label_selector=selector,
            ),
            run_config=RunConfig(
                name=f"slot-{number}",
                storage_path=scratch,
                # The fleet replaces a slot that fails, once it has told the driver.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            ),
        )

    def _create_default_callbacks(self) -> list[Any]:
        kept = [callback for callback in super()._create_default_callbacks() if not isinstance(callback, self._unused)]
        return [*kept, _NoDatasets()]
