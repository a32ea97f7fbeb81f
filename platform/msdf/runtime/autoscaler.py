"""Which workers a cluster's autoscaler may start. Ray does not publish that, so this runs on the head and reads the
autoscaler's own configuration."""

import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def worker_types() -> list[tuple[dict[str, float], int]]:
    """Each type's resources, and the most nodes of it. Empty for a cluster of fixed size."""
    config = _from_monitor() or _from_kuberay()
    return types_in(config) if config else []


def types_in(config: dict[str, Any]) -> list[tuple[dict[str, float], int]]:
    most = config["max_workers"]
    counted = (
        (kind.get("resources", {}), min(kind.get("max_workers", 0 if name == config["head_node_type"] else most), most))
        for name, kind in config["available_node_types"].items()
    )
    return [(resources, count) for resources, count in counted if count]


def _from_monitor() -> dict[str, Any] | None:
    """`ray up` and `ray start --autoscaling-config` name the file to the head's monitor process."""
    ours = f"--logs-dir={ray._private.worker.global_worker.node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        if ours in (arguments := process.info["cmdline"] or []):
            for name, _, path in (argument.partition("=") for argument in arguments):
                if name == "--autoscaling-config":
                    return yaml.safe_load(Path(process.cwd(), os.path.expanduser(path)).read_text())
    return None


def _from_kuberay() -> dict[str, Any] | None:
    """KubeRay lets the head's pod read its RayCluster if, and only if, that has an autoscaler."""
    if not ("RAY_CLUSTER_NAME" in os.environ and _NAMESPACE.exists()):
        return None
    from ray.autoscaler._private.kuberay import autoscaling_config
    from requests import HTTPError

    producer = autoscaling_config.AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], _NAMESPACE.read_text())
    try:
        resource = producer.kubernetes_api_client.get(producer._ray_cr_path)
    except HTTPError as error:
        if error.response is not None and error.response.status_code == 403:
            return None
        raise
    scales = resource["spec"].get("enableInTreeAutoscaling")
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(resource) if scales else None
