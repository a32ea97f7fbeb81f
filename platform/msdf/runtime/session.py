"""Connects to a Ray cluster, or starts a private one that listens on loopback and calls nobody."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import joblib
import psutil
import ray

import msdf
from msdf.config.secrets import public_uri, redact
from msdf.environment import NO_TELEMETRY, variables
from msdf.errors import RayDied, UserError, first_line
from msdf.runtime.ray_private import forget_token

# In a process of its own, the head gets its own environment and process group, and the caller's stay as they are.
_HEAD = """
import signal, sys, ray
ray.init("local", num_cpus=int(sys.argv[2]), include_dashboard=False, log_to_driver=False, _temp_dir=sys.argv[1])
print(ray.get_runtime_context().gcs_address, flush=True)
signal.pause()
"""
_HEAD_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # means loopback only, on Linux too
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # With no dashboard nobody reads these, and gathering them takes time from the trials.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}


def is_embedded(address: str | None) -> bool:
    return not ray.is_initialized() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connected(address: str | None) -> Iterator[Callable[[], None]]:
    """Yields a check that raises RayDied. A connection that the caller made is used and left open."""
    with ExitStack() as stack:
        if is_embedded(address):
            yield stack.enter_context(_embedded())
            return
        if not ray.is_initialized():
            _join(address or os.environ["RAY_ADDRESS"])
            stack.callback(ray.shutdown)
        yield lambda: None


def _join(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")):
        raise UserError(
            "The driver must run on a node of the cluster. Send it there with `ray job submit`, "
            "or give resources.address=local to run on this machine."
        )
    # A job's runtime environment brings the package already.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        if (place := urlsplit(f"//{address}")).port:  # Ray itself would try a closed port for many minutes
            socket.create_connection((place.hostname, place.port), timeout=30).close()
        ray.init(address, runtime_env=None if in_job else {"py_modules": [msdf]})
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = redact(first_line(error), address)
        raise UserError(f"Cannot join the Ray cluster at '{public_uri(address)}': {cause}") from None


@contextmanager
def _embedded() -> Iterator[Callable[[], None]]:
    if os.name != "posix":
        raise UserError("A private Ray needs a POSIX shell and process groups. On Windows, run msdf inside WSL 2.")
    with ExitStack() as stack:
        # Not under TMPDIR or `out`: Ray's socket paths must fit in 107 bytes.
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="msdf-", dir="/tmp", ignore_cleanup_errors=True)
        )
        stack.callback(forget_token)
        stack.enter_context(
            variables(NO_TELEMETRY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)})
        )
        head, port = stack.enter_context(_head(scratch, stack.enter_context(_process_group(scratch))))
        raylet = next(child for child in head.children() if child.name() == "raylet")
        forget_token()
        stack.callback(ray.shutdown)
        # Ray would swap a plain 127.0.0.1 for the address by which this machine reaches the internet.
        ray.init(f"[::ffff:127.0.0.1]:{port}")

        def check() -> None:
            """Ray does not tell a driver that its raylet has died: calls wait for good."""
            with suppress(psutil.NoSuchProcess):
                if raylet.status() != psutil.STATUS_ZOMBIE:
                    return
            raise RayDied("Ray's raylet was killed, perhaps for lack of memory")

        yield check


@contextmanager
def _head(scratch: str, group: int) -> Iterator[tuple[psutil.Process, str]]:
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # in its home, or it probes cloud metadata services
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    defaults = {"HF_HOME": str(cache / "huggingface"), "PYTHONUSERBASE": str(Path.home() / ".local")}
    defaults["TRITON_HOME"] = str(Path.home())  # or each study would compile the GPU's kernels again
    defaults["RAY_worker_niceness"] = "0"  # Ray's 15 starves the workers
    command = [sys.executable, "-P", "-c", _HEAD, scratch, str(joblib.cpu_count())]
    environment = defaults | dict(os.environ) | _HEAD_SETTINGS | {"HOME": scratch}
    with Path(scratch, "head.log").open("w+") as log:
        head = psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, process_group=group
        )
        try:
            address = head.stdout.readline().decode().strip()
            print(said := Path(log.name).read_text(errors="replace"), file=sys.stderr)
            if not address:
                raise UserError(f"Ray cannot start: {said.strip().rpartition(chr(10))[2]}")
            yield head, address.rpartition(":")[2]
        finally:
            # Ray's own shutdown gives each process a second to end, and returns before the workers have gone.
            with suppress(psutil.NoSuchProcess):
                for process in [*head.children(recursive=True), head]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            head.stdout.close()
            head.wait()


@contextmanager
def _process_group(scratch: str) -> Iterator[int]:
    """A group whose leader ends it, and removes `scratch`, when its pipe closes: however the driver ends.

    In the driver's own group, Ray would die of the SIGTERM that `timeout` sends, before the driver could stop well.
    """
    script = 'read line; rm -rf -- "$0"; kill -s KILL 0'
    with subprocess.Popen(["/bin/sh", "-c", script, scratch], stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, signal.SIGKILL)  # a fork of the driver may hold the pipe open
