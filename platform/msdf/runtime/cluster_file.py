"""Reads a cluster file, for `ray up` or a KubeRay RayJob, into an `Outline` that lists its faults.

Ray has no public call that validates either kind offline, so this uses the autoscaler's private parsers.
"""

import io
import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import ray
import yaml
from jsonschema import Draft7Validator

from msdf.errors import UserError, first_line, nearest
from msdf.runtime import ray_private

Document = dict[str, Any]

_SHORTEST_IDLE_S = 120  # several times a trainer's start

_LISTENS_WIDELY = re.compile(r"--(?:dashboard-)?host[=\s]+['\"]?(?:0\.0\.0\.0|\[?::\]?(?![\w:]))")

_VERBS = ("tune", "train", "ablate")
_DEFAULT_IDLE_S = 60
_LASTING_VOLUMES = {"persistentVolumeClaim", "nfs", "csi"}


@dataclass(frozen=True)
class NodeType:
    name: str
    resources: dict[str, int]
    least: int
    most: int
    idle_s: float | None  # None where nothing removes idle nodes
    is_head: bool = False
    is_sized: bool = True  # false where Ray will ask the cloud what the node has

    def faults(self) -> Iterator[str]:
        if min(self.least, self.most) < 0:
            yield f"Node type '{self.name}' has a negative number of workers."
        elif self.least > self.most:
            yield f"Node type '{self.name}' has a minimum of {self.least} workers, above its maximum of {self.most}."
        for key in self.resources:
            if (meant := key.upper().removesuffix("S")) in ("CPU", "GPU") and key != meant:
                yield f"Node type '{self.name}' has the resource '{key}', which no trial asks for. Write '{meant}'."
        if self.idle_s is not None and self.idle_s < _SHORTEST_IDLE_S and self.least < self.most:
            yield (
                f"Node type '{self.name}' has an idle timeout of {self.idle_s:g} seconds, so a node can be removed "
                f"while a trainer is starting. Give it at least {_SHORTEST_IDLE_S} seconds."
            )


@dataclass
class Outline:
    """What both kinds of file come down to. It has no node types if the file was too broken to read."""

    title: str
    faults: list[str]
    node_types: list[NodeType] = field(default_factory=list)
    most_workers: int = 0
    job: list[str] = field(default_factory=list)  # the arguments that the file itself gives msdf
    volumes: list[str] | None = None  # the head's folders that outlive the job; None if all do
    blanks: list[str] = field(default_factory=list)  # the FILL_IN placeholders that are still in the file


def read_cluster_file(path: Path) -> Outline:
    document = _read(path)
    outline = _outline_rayjob(document) if "kind" in document else _outline_launcher(document, path.parent)
    outline.blanks = list(dict.fromkeys(re.findall(r"FILL_IN\w*", json.dumps(document))))
    return outline


def _read(path: Path) -> Document:
    try:
        # Plain YAML typing, as in Ray and kubectl. The JSON round trip makes keys strings and copies shared anchors.
        documents = json.loads(json.dumps(list(yaml.safe_load_all(path.read_bytes())), default=str))
    except OSError as error:
        raise UserError(f"Cannot read the cluster file '{path}': {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {first_line(error)}.") from None
    mappings = [document for document in documents if isinstance(document, dict)]
    rayjobs = [document for document in mappings if document.get("kind") == "RayJob"]
    if len(rayjobs) == 1:
        return rayjobs[0]
    if len(documents) == len(mappings) == 1 and {"cluster_name", "provider"} & set(mappings[0]):
        return mappings[0]
    raise UserError(f"{path} must be a file for `ray up`, with cluster_name and provider, or hold one KubeRay RayJob.")


def _schema_faults(document: Document, package: str, schema_file: str) -> tuple[list[str], bool]:
    """Every breach of a JSON schema, and whether the document is still sound enough to read on."""
    validator = Draft7Validator(json.loads((files(package) / schema_file).read_bytes()))
    faults, is_readable = [], True
    for error in validator.iter_errors(document):
        place = ".".join(map(str, error.absolute_path)) or "The top level"
        if error.validator == "additionalProperties":
            known = error.schema["properties"]
            unknown = [key for key in error.instance if key not in known]
            faults += [f"{place} has the unknown key '{key}'.{nearest(key, known)}" for key in unknown]
        else:
            is_readable = False
            # A whole section is not quoted: it may be long, or hold credentials.
            is_section = isinstance(error.instance, dict | list)
            faults.append(
                f"{place}: {error.message.replace(repr(error.instance), 'it') if is_section else error.message}."
            )
    return faults, is_readable


def _outline_launcher(document: Document, folder: Path) -> Outline:
    faults, is_readable = _schema_faults(document, "ray.autoscaler", "ray-schema.json")
    if not is_readable:
        return Outline("", faults)
    try:
        config = _with_defaults(document)
    except Exception as error:  # it refuses with assertions and several kinds of exception
        return Outline("", [*faults, f"Ray refuses it: {first_line(error)}"])
    if not faults:
        try:
            ray_private.validate_cluster(config)
        except ValueError as error:
            faults.append(first_line(error))

    provider, node_types = config["provider"], list(_launcher_node_types(config))
    faults += _launcher_exposure_faults(config)
    faults += _setup_faults(config, folder)
    if provider["type"] == "aws":
        faults += _aws_faults(config)
    title = f"'{config['cluster_name']}' on {provider['type']} {provider.get('region', '')}".strip()
    return Outline(title, faults, node_types, config["max_workers"])


def _with_defaults(document: Document) -> Document:
    """Fills in Ray's defaults, which needs no cloud, and hides what Ray prints meanwhile."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            return ray_private.complete_cluster(document)
    finally:
        logging.disable(logging.NOTSET)


def _launcher_node_types(config: Document) -> Iterator[NodeType]:
    for name, node in config["available_node_types"].items():
        resources, least, most = node["resources"], node["min_workers"], node["max_workers"]
        is_sized = "CPU" in resources and ("GPU" in resources or not _has_gpus(node["node_config"]))
        if name == config["head_node_type"]:
            yield NodeType(name, resources, 1, 1, None, is_head=True, is_sized=is_sized)
        if name != config["head_node_type"] or least or most:
            idle_s = node.get("idle_timeout_s", 60 * config.get("idle_timeout_minutes", 5))
            yield NodeType(name, resources, least, most, idle_s, is_sized=is_sized)


def _commands(config: Document, *stages: str) -> str:
    return "\n".join(command for stage in stages for command in config.get(f"{stage}_commands", []))


def _launcher_exposure_faults(config: Document) -> Iterator[str]:
    commands = _commands(config, "initialization", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    if config.get("auth_mode") == "disabled" or re.search(r"RAY_AUTH_MODE=['\"]?disabled", commands):
        yield "Token authentication is off, so whoever reaches the head can run code on it. Use auth_mode: token."
    for option in dict.fromkeys(_LISTENS_WIDELY.findall(commands)):
        whose = " (as in Ray's default head_start_ray_commands)" * ("dashboard" in option)
        yield f"A server listens on every interface, with `{option}`{whose}. Use 127.0.0.1 and a tunnel."


def _setup_faults(config: Document, folder: Path) -> Iterator[str]:
    if "ray-wheels/latest" in _commands(config, "head_setup") and not config.get("docker"):
        yield "The nodes get a nightly Ray, as in Ray's default setup_commands. Install from constraints.txt."
    if config["max_workers"] and "--autoscaling-config" not in _commands(config, "head_start_ray"):
        yield "head_start_ray_commands has no `ray start --autoscaling-config=...`, so no worker would ever start."
    for local in config.get("file_mounts", {}).values():
        path = Path(str(local)).expanduser()
        if not (path.exists() or (folder / path).exists()):
            yield f"file_mounts names '{local}', which does not exist."


def _has_gpus(node_config: Document) -> bool:
    return bool(re.match(r"(g|gr|p)\d", str(node_config.get("InstanceType"))))


def _aws_faults(config: Document) -> Iterator[str]:
    provider = config["provider"]
    region = provider.get("region")
    if not region:
        yield "provider.region is missing. Give one, such as us-west-2."
    elif not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        yield f"provider.region is '{region}', which is not a region such as us-west-2."
    else:
        for zone in provider.get("availability_zone", "").replace(",", " ").split():
            if not zone.startswith(region):
                yield f"provider.availability_zone has '{zone}', which is not in {region}."
    for rule in _mappings(provider.get("security_group", {}).get("IpPermissions")):
        for source in _mappings(rule.get("IpRanges")) + _mappings(rule.get("Ipv6Ranges")):
            if (addresses := str(source.get("CidrIp") or source.get("CidrIpv6"))).endswith("/0"):
                first, last = rule.get("FromPort", -1), rule.get("ToPort", -1)
                ports = "every port" if first == -1 else f"port {first}" if first == last else f"ports {first}-{last}"
                yield f"provider.security_group opens {ports} to the world ({addresses}). Use a tunnel."
    for name, node in config["available_node_types"].items():
        for fault in _aws_node_faults(node["node_config"], node["resources"], name == config["head_node_type"]):
            yield f"Node type '{name}' {fault}"


def _aws_node_faults(node: Document, resources: dict[str, int], is_head: bool) -> Iterator[str]:
    market = node.get("InstanceMarketOptions")
    if is_head and isinstance(market, dict) and market.get("MarketType") == "spot":
        yield "is the head and a spot instance. The driver and the studies are on it: make it on-demand."
    if "LaunchTemplate" in node:
        return  # the rest may be in the template, which only AWS can show
    if not node.get("InstanceType"):
        yield "has no InstanceType."
    elif resources.get("GPU") and re.match(r"[cmrt]\d", str(node["InstanceType"])):
        yield f"claims a GPU, and {node['InstanceType']} has none."
    if str(node.get("ImageId") or "").lower() in ("", "latest_dlami"):
        yield "has no ImageId, and Ray's default image (Ubuntu 18.04) is too old for torch."
    if not (node.get("SecurityGroupIds") or node.get("NetworkInterfaces")):
        yield "has no SecurityGroupIds, and the group that Ray would make opens SSH to the world (0.0.0.0/0)."


def _mappings(items: Any) -> list[Document]:
    """Ray's schema leaves the shape of AWS's own settings open."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _outline_rayjob(document: Document) -> Outline:
    faults, is_readable = _schema_faults(document, __package__, "rayjob.schema.json")
    if not is_readable:
        return Outline("", faults)
    name, spec = document["metadata"]["name"], document["spec"]
    cluster = {"workerGroupSpecs": []} | spec["rayClusterSpec"]
    faults += _rayjob_exposure_faults(cluster)
    faults += _group_faults(cluster)
    faults += _runtime_env_faults(spec.get("runtimeEnvYAML", ""))
    if cluster["rayVersion"].split(".")[:2] != ray.__version__.split(".")[:2]:
        faults.append(f"rayVersion is {cluster['rayVersion']}, and msdf runs on Ray {ray.__version__}.")
    try:
        job = _entrypoint_arguments(spec["entrypoint"])
    except ValueError as error:
        job = []
        faults.append(f"spec.entrypoint is not a shell command: {first_line(error)}.")
    try:
        derived = ray_private.kuberay_node_types(cluster)
    except Exception as error:  # it refuses with assertions and several kinds of exception
        return Outline("", [*faults, f"Ray's autoscaler refuses it: {first_line(error)}"])
    node_types = list(_rayjob_node_types(cluster, derived))
    most_workers = sum(node.most for node in node_types if not node.is_head)
    return Outline(
        f"RayJob '{name}'", faults, node_types, most_workers, job, _lasting_volumes(cluster["headGroupSpec"])
    )


def _rayjob_node_types(cluster: Document, derived: Document) -> Iterator[NodeType]:
    idle_s = cluster.get("autoscalerOptions", {}).get("idleTimeoutSeconds", _DEFAULT_IDLE_S)
    yield NodeType("head", derived[""]["resources"], 1, 1, None, is_head=True)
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


def _rayjob_exposure_faults(cluster: Document) -> Iterator[str]:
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
        ray_private.validate_env_vars((yaml.safe_load(text) or {}).get("env_vars", {}))
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        yield f"spec.runtimeEnvYAML is not a runtime environment: {first_line(error)}"


def _entrypoint_arguments(entrypoint: str) -> list[str]:
    """What follows msdf's verb, up to an option or the command's end."""
    words = list(dropwhile(lambda word: word not in _VERBS, shlex.split(entrypoint)))[1:]
    return list(takewhile(lambda word: not word.startswith(("-", "&", "|", ";", ">", "2>")), words))


def _lasting_volumes(head: Document) -> list[str]:
    lasting = {
        volume["name"] for volume in head["template"]["spec"].get("volumes", []) if _LASTING_VOLUMES & set(volume)
    }
    return [mount["mountPath"] for mount in _ray_container(head).get("volumeMounts", []) if mount["name"] in lasting]
