"""A file for `ray up`: Ray's own validation, and what that lets through."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from ray.autoscaler._private.util import prepare_config, validate_config

from msdf.errors import first_line
from msdf.runtime.definition.aws import aws_faults, has_gpus
from msdf.runtime.definition.outline import Document, NodeType, Outline, schema_faults

_LISTENS_WIDELY = re.compile(r"--(?:dashboard-)?host[=\s]+['\"]?(?:0\.0\.0\.0|\[?::\]?(?![\w:]))")


def outline_launcher(document: Document, folder: Path) -> Outline:
    faults, is_readable = schema_faults(document, "ray.autoscaler", "ray-schema.json")
    if not is_readable:
        return Outline("", faults)
    try:
        config = _with_defaults(document)
    except Exception as error:  # it refuses with assertions and several kinds of exception
        return Outline("", [*faults, f"Ray refuses it: {first_line(error)}"])
    if not faults:
        try:
            validate_config(config)
        except ValueError as error:
            faults.append(first_line(error))

    provider, node_types = config["provider"], list(_node_types(config))
    faults += _exposure_faults(config)
    faults += _setup_faults(config, folder)
    if provider["type"] == "aws":
        faults += aws_faults(config)
    title = f"'{config['cluster_name']}' on {provider['type']} {provider.get('region', '')}".strip()
    return Outline(title, faults, node_types, config["max_workers"])


def _with_defaults(document: Document) -> Document:
    """Ray takes them from a file of its own and asks no cloud. Its running commentary is dropped."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            return prepare_config(document)
    finally:
        logging.disable(logging.NOTSET)


def _node_types(config: Document) -> Iterator[NodeType]:
    for name, node in config["available_node_types"].items():
        resources, least, most = node["resources"], node["min_workers"], node["max_workers"]
        is_sized = "CPU" in resources and ("GPU" in resources or not has_gpus(node["node_config"]))
        if name == config["head_node_type"]:
            yield NodeType(name, resources, 1, 1, None, is_head=True, is_sized=is_sized)
        if name != config["head_node_type"] or least or most:
            idle_s = node.get("idle_timeout_s", 60 * config.get("idle_timeout_minutes", 5))
            yield NodeType(name, resources, least, most, idle_s, is_sized=is_sized)


def _commands(config: Document, *stages: str) -> str:
    return "\n".join(command for stage in stages for command in config.get(f"{stage}_commands", []))


def _exposure_faults(config: Document) -> Iterator[str]:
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
