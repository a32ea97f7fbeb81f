"""Every private name of Ray that msdf uses, each with its reason. tests/runtime/test_ray_private.py guards them."""

import math
from typing import Any


def forget_token() -> None:
    """Ray keeps the first token that it loads. Each private Ray has a new one, and the caller's own comes back."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")  # Ray 2.60 also keeps the RAY_AUTH_MODE that it saw on import
    AuthenticationTokenLoader.instance().reset_cache()


class WithoutIdleHelpers:
    """Mixed into a trainer, so that it starts no process for Ray Data, and none to clean up its placement group.

    msdf uses no Ray Data, and the pool cleans up. Train's cleaner cannot work without a dashboard, and outlives the
    study as a detached actor. Each costs 200 MB and seconds of start-up. If Ray renames them, they only come back.
    """

    IDLE = ("DatasetsCallback", "PlacementGroupCleanerCallback")

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in self.IDLE]


def most_iterations(scheduler: Any) -> float:
    """ASHA's or HyperBand's `max_t`. They do not publish it, and one that is too low would waste a whole search."""
    limit = getattr(scheduler, "_max_t", None) or getattr(scheduler, "_max_t_attr", None)
    stops = getattr(scheduler, "_stop_last_trials", True)
    return limit if limit and stops and getattr(scheduler, "_time_attr", None) == "training_iteration" else math.inf


def trials_ahead(scheduler: Any) -> int:
    """How many trials must wait for a worker. HyperBand never leaves its first bracket unless that overflows."""
    return getattr(scheduler, "_s_max_1", 1)


def kuberay_config(name: str, namespace: str) -> dict[str, Any] | None:
    """A RayCluster as its autoscaler sees it. Ray does not publish which nodes may come, and groups are sized by them.

    KubeRay lets the head's pod read its RayCluster if, and only if, that has an autoscaler.
    """
    from ray.autoscaler._private.kuberay import autoscaling_config
    from requests import HTTPError

    producer = autoscaling_config.AutoscalingConfigProducer(name, namespace)
    try:
        resource = producer.kubernetes_api_client.get(producer._ray_cr_path)
    except HTTPError as error:
        if error.response is not None and error.response.status_code == 403:
            return None
        raise
    scales = resource["spec"].get("enableInTreeAutoscaling")
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(resource) if scales else None


# Ray's own checks of cluster files, which it offers only as part of a launch. test_cluster_check.py guards these.


def complete_cluster(document: dict[str, Any]) -> dict[str, Any]:
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(document)


def validate_cluster(config: dict[str, Any]) -> None:
    from ray.autoscaler._private.util import validate_config

    validate_config(config)


def validate_env_vars(variables: dict[str, str]) -> None:
    from ray._private.runtime_env.validation import parse_and_validate_env_vars

    parse_and_validate_env_vars(variables)


def kuberay_node_types(spec: dict[str, Any]) -> dict[str, Any]:
    """By the group's name, with the head's under the empty name."""
    from ray.autoscaler._private.kuberay import autoscaling_config

    types = autoscaling_config._generate_available_node_types_from_ray_cr_spec(spec)
    return {"": types.pop(autoscaling_config._HEAD_GROUP_NAME), **types}
