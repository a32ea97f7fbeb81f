"""What a trainer sends to its controller. Apart from trainer.py, so that the controller loads no torch."""

from types import SimpleNamespace
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


class NoStore(BackendConfig):
    """In place of TorchConfig, whose rendezvous store listens on every interface."""

    backend = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class NoBarrier(WorkerGroupCallback):
    """Leaves out the actor behind `ray.train.report`, which a slot never calls. Runs in the slot's own controller."""

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        absent = SimpleNamespace(remote=lambda **_: False)  # Train refuses None
        worker_group.SynchronizationActor = SimpleNamespace(options=lambda **_: absent)  # type: ignore[assignment, misc]
        state._shutdown_sync_actor = lambda sync_actor: None


class NoCoordinator(FixedScalingPolicy):
    """Train's own policy starts an actor that outlives the job, and holds nodes for minutes after a killed one."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass
