"""A KubeRay RayJob, read as Ray's autoscaler reads it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, takewhile

import ray
import yaml
from ray._private.runtime_env.validation import parse_and_validate_env_vars
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _HEAD_GROUP_NAME,
    _generate_available_node_types_from_ray_cr_spec,
)

from msdf.errors import first_line
from msdf.runtime.definition.outline import Document, NodeType, Outline, schema_faults

_VERBS = ("tune", "train", "ablate")
_DEFAULT_IDLE_S = 60
_LASTING_VOLUMES = {"persistentVolumeClaim", "nfs", "csi"}


def outline_rayjob(document: Document) -> Outline:
    faults, is_readable = schema_faults(document, __package__, "rayjob.schema.json")
    if not is_readable:
        return Outline("", faults)
    name, spec = document["metadata"]["name"], document["spec"]
    cluster = {"workerGroupSpecs": []} | spec["rayClusterSpec"]
    faults += _exposure_faults(cluster)
    faults += _group_faults(cluster)
    faults += _runtime_env_faults(spec.get("runtimeEnvYAML", ""))
    if cluster["rayVersion"].split(".")[:2] != ray.__version__.split(".")[:2]:
        faults.append(f"rayVersion is {cluster['rayVersion']}, and msdf runs on Ray {ray.__version__}.")
    try:
        job = _arguments(spec["entrypoint"])
    except ValueError as error:
        job = []
        faults.append(f"spec.entrypoint is not a shell command: {first_line(error)}.")
    try:
        derived = _generate_available_node_types_from_ray_cr_spec(cluster)
    except Exception as error:  # it refuses with assertions and several kinds of exception
        return Outline("", [*faults, f"Ray's autoscaler refuses it: {first_line(error)}"])
    node_types = list(_node_types(cluster, derived))
    most_workers = sum(node.most for node in node_types if not node.is_head)
    return Outline(f"RayJob '{name}'", faults, node_types, most_workers, job, _volumes(cluster["headGroupSpec"]))


def _node_types(cluster: Document, derived: Document) -> Iterator[NodeType]:
    idle_s = cluster.get("autoscalerOptions", {}).get("idleTimeoutSeconds", _DEFAULT_IDLE_S)
    yield NodeType("head", derived[_HEAD_GROUP_NAME]["resources"], 1, 1, None, is_head=True)
    for group in cluster["workerGroupSpecs"]:
        name, node = group["groupName"], derived[group["groupName"]]
        least, most = node["min_workers"], node["max_workers"]
        if cluster.get("enableInTreeAutoscaling"):
            yield NodeType(name, node["resources"], least, most, node.get("idle_timeout_s", idle_s))
        else:
            fixed = max(least, min(group.get("replicas", 0) * group.get("numOfHosts", 1), most))
            yield NodeType(name, node["resources"], fixed, min(fixed, most), None)


def _ray_container(group: Document) -> Document:
    return group["template"]["spec"]["containers"][0]


def _exposure_faults(cluster: Document) -> Iterator[str]:
    head = cluster["headGroupSpec"]
    variables = {variable["name"]: variable.get("value") for variable in _ray_container(head).get("env", [])}
    has_token = "authOptions" in cluster or bool({"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(variables))
    if not has_token or "disabled" in (cluster.get("authOptions", {}).get("mode"), variables.get("RAY_AUTH_MODE")):
        yield "Token authentication is not set up. Give rayClusterSpec `authOptions: {mode: token}`."
    match head:
        case {"serviceType": "LoadBalancer" | "NodePort" as kind} | {
            "headService": {"spec": {"type": "LoadBalancer" | "NodePort" as kind}}
        }:
            yield f"The head's service is a {kind}, open beyond Kubernetes. Use ClusterIP and `kubectl port-forward`."
    if head.get("enableIngress"):
        yield "enableIngress opens the dashboard beyond Kubernetes. Use `kubectl port-forward`."


def _group_faults(cluster: Document) -> Iterator[str]:
    workers = cluster["workerGroupSpecs"]
    for name, count in Counter(group["groupName"] for group in workers).items():
        if count > 1:
            yield f"{count} worker groups are named '{name}'."
    for group in workers:
        starts_empty = not (group.get("replicas") or group["minReplicas"])
        if starts_empty and group["maxReplicas"] and not cluster.get("enableInTreeAutoscaling"):
            yield f"Group '{group['groupName']}' starts empty and stays so. Set enableInTreeAutoscaling: true."
    for group in [cluster["headGroupSpec"], *workers]:
        name, resources = group.get("groupName", "head"), _ray_container(group).get("resources", {})
        limits, requests = resources.get("limits", {}), resources.get("requests", {})
        for key in limits | requests:
            if key.lower().removesuffix("s").endswith("gpu") and not key.endswith("/gpu"):
                yield f"Group '{name}' asks for '{key}', which is not Kubernetes' name for a GPU. Write nvidia.com/gpu."
            elif key.endswith("/gpu") and str(requests.get(key, limits.get(key))) != str(limits.get(key)):
                yield f"Group '{name}' must have {key} in its limits, and the same number in its requests if any."


def _runtime_env_faults(text: str) -> Iterator[str]:
    try:
        parse_and_validate_env_vars((yaml.safe_load(text) or {}).get("env_vars", {}))
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        yield f"spec.runtimeEnvYAML is not a runtime environment: {first_line(error)}"


def _arguments(entrypoint: str) -> list[str]:
    """What follows msdf's verb, up to an option or the command's end."""
    words = list(dropwhile(lambda word: word not in _VERBS, shlex.split(entrypoint)))[1:]
    return list(takewhile(lambda word: not word.startswith(("-", "&", "|", ";", ">", "2>")), words))


def _volumes(head: Document) -> list[str]:
    lasting = {
        volume["name"] for volume in head["template"]["spec"].get("volumes", []) if _LASTING_VOLUMES & set(volume)
    }
    return [mount["mountPath"] for mount in _ray_container(head).get("volumeMounts", []) if mount["name"] in lasting]
