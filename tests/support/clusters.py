"""Real Ray clusters on this machine's loopback, whose Python has msdf's dependencies but not msdf."""

import secrets
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import Command, free_port, msdf_command

# As Ray's own test clusters add a node: `ray start --address` is not for a cluster that stays on loopback.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_port=None, dashboard_agent_listen_port=0)
size = dict(num_cpus=int(sys.argv[2]), num_gpus=int(sys.argv[3]), object_store_memory=100_000_000)
node = Node(RayParams(gcs_address=sys.argv[1], temp_dir=sys.argv[4], **ports, **size), head=False, spawn_reaper=False)
print("Ray runtime started")
signal.pause()
"""


class LocalCluster(ExitStack):
    def __init__(self, *head_options, port=None, env=None, head_env=None):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head probes cloud metadata services
        self.python = _python_without_msdf(self.home / "venv")
        self.address = f"127.0.0.1:{port or free_port()}"
        self.env = (env or {}) | {
            "HOME": str(self.home),
            "PATH": f"{self.python.parent}:/usr/bin:/bin",
            "PYTHONPATH": "",
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "MSDF_PRETEND_GPUS": "1",
        }
        options = [f"--port={self.address.partition(':')[2]}", f"--ray-client-server-port={free_port()}"]
        options += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        options += ["--object-store-memory=100000000", *head_options]
        try:
            self.head = self._started(self.ray("start", "--head", "--block", *options, env=head_env, cwd=self.home))
        except BaseException:
            self.close()
            raise

    def add_node(self, cpus, gpus=0):
        """With pretend GPUs, and a folder of its own, or it would unpack a job's files over the head's."""
        folder = tempfile.mkdtemp(dir=self.home)
        return self._started(Command(self.python, "-c", _NODE, self.address, cpus, gpus, folder, env=self.env))

    def ray(self, *arguments, env=None, cwd=None):
        return Command(self.python, "-m", "ray.scripts.scripts", *arguments, env=self.env | (env or {}), cwd=cwd)

    def msdf(self, *arguments, env=None):
        """A driver that has msdf, and joins the cluster by its address."""
        return msdf_command(*arguments, f"resources.address={self.address}", env=self.env | (env or {}), cwd=self.home)

    def _started(self, node):
        self.enter_context(node)
        node.until(lambda: "Ray runtime started" in node.output)
        return node


def _python_without_msdf(folder):
    """The editable install is a .pth file, and Python reads none in a folder that another .pth file names."""
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-I", "-c", "import msdf"], capture_output=True).returncode
    return python
