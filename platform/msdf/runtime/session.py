"""Connects to a Ray cluster, or starts a private one that listens on loopback and calls nobody."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import ray
from ray._common.network_utils import parse_address
from ray._private import ray_constants, services
from ray._private import worker as ray_worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

import msdf
from msdf.config.secrets import public_uri, redact
from msdf.environment import NO_TELEMETRY, variables
from msdf.errors import UserError, first_line


def is_embedded(address: str | None) -> bool:
    return not ray.is_initialized() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connected(address: str | None) -> Iterator[list[psutil.Process]]:
    """Yields a private Ray's raylet, if there is one. The caller's own connection is used and left open."""
    with ExitStack() as stack:
        vital = []
        if is_embedded(address):
            vital = stack.enter_context(embedded())
        elif not ray.is_initialized():
            _join(address or os.environ["RAY_ADDRESS"])
            stack.callback(ray.shutdown)
        yield vital


def _join(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")):
        raise UserError(
            "The driver must run on a node of the cluster. Send it there with `ray job submit`, "
            "or give resources.address=local to run on this machine."
        )
    # A job's runtime environment brings the package already.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        if host_and_port := parse_address(address):  # Ray itself would try a closed port for many minutes
            socket.create_connection((host_and_port[0], int(host_and_port[1])), timeout=30).close()
        ray.init(address, runtime_env=None if in_job else {"py_modules": [msdf]})
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = redact(first_line(error), address)
        raise UserError(f"Cannot join the Ray cluster at '{public_uri(address)}': {cause}") from None


@contextmanager
def embedded() -> Iterator[list[psutil.Process]]:
    if os.name != "posix":
        raise UserError("A private Ray needs a POSIX shell and process groups. On Windows, run msdf inside WSL 2.")
    # Not under TMPDIR or `out`: Ray's socket paths must fit in 107 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="msdf-", dir="/tmp", ignore_cleanup_errors=True) as scratch,
        _guard(scratch) as group,
    ):
        # With this file in its home, a Ray head does not probe cloud metadata services.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        inherited = {
            "HOME": scratch,
            "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        }
        private = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # means loopback only, on Linux too
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112 - Ray's 15 starves them
            # With no dashboard nobody reads these, and gathering them takes time from the trials.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_event_stats": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False  # read at Ray's import
        earlier = set(psutil.Process().children())
        try:
            with variables(NO_TELEMETRY | private):
                AuthenticationTokenLoader.instance().reset_cache()
                started: list[psutil.Process] = []
                try:
                    with variables(inherited), _starting_in(group):
                        ray.init("local", include_dashboard=False, _temp_dir=scratch)
                        started = [child for child in psutil.Process().children() if child not in earlier]
                    yield [process for process in started if process.name() == "raylet"]
                finally:
                    _stop(started)
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_open
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _guard(scratch: str) -> Iterator[int]:
    """A process group whose leader ends it, and removes `scratch`, when its pipe closes: however the driver ends.

    Ray's agents outlive a driver that is killed while they start. And in the driver's own group, Ray would die of the
    SIGTERM that `timeout` sends, before the driver could stop well.
    """
    script = 'read line; rm -rf -- "$0"; kill -s KILL 0'
    with subprocess.Popen(["/bin/sh", "-c", script, scratch], stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, signal.SIGKILL)  # a fork of the driver may hold the pipe open


@contextmanager
def _starting_in(group: int) -> Iterator[None]:
    plain = services.ConsolePopen
    services.ConsolePopen = partial(plain, process_group=group)  # type: ignore[assignment, misc]
    try:
        yield
    finally:
        services.ConsolePopen = plain  # type: ignore[misc]


def _stop(started: list[psutil.Process]) -> None:
    """Ray's own shutdown gives each of its processes a second to end, and returns before their workers have gone."""
    family = list(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    node, ray_worker._global_node = ray_worker._global_node, None
    ray.shutdown()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if node:
        node.kill_all_processes(check_alive=False, wait=True)
