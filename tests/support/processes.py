"""Commands in sessions of their own, so that a test can see and end all that they start, and nothing else."""

import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

PATIENCE_S = 400  # only a failure waits this long


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Command:
    def __init__(self, *arguments, env=None, cwd=None):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.ray_folders, self.addresses = set(), set()
        self.process = subprocess.Popen(
            [str(argument) for argument in arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self.kill()
        if error:
            print(self.output[-6000:])
        for folder in self.ray_folders:  # which a killed driver cannot remove
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def family(self):
        """Its living processes, orphans too."""
        found = []
        for process in map(_in_session(self.process.pid), psutil.pids()):
            with suppress(psutil.Error):
                if process and process.status() != psutil.STATUS_ZOMBIE:
                    self.ray_folders.update(re.findall(r"(/tmp/msdf-\w+)/session_", " ".join(process.cmdline())))
                    found.append(process)
        return found

    def raylets(self):
        found = set()
        for process in self.family():
            with suppress(psutil.Error):
                found |= {process.pid} if process.name() == "raylet" else set()
        return found

    def note_sockets(self):
        """Adds both ends of its processes' sockets to `addresses`."""
        family = {process.pid for process in self.family()}
        ends = [end for each in psutil.net_connections() if each.pid in family for end in (each.laddr, each.raddr)]
        self.addresses.update(ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends if end)

    def leftovers(self):
        return [*self.family(), *filter(os.path.exists, self.ray_folders)]

    def until(self, condition):
        """Waits for something that must happen while the command runs."""

        def met():
            running = self.process.poll() is None
            result = condition()
            assert result or running, f"the command ended first:\n{self.output[-3000:]}"
            return result

        return until(met)

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def kill(self):
        while family := self.family():
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()


def _in_session(session):
    def find(pid):
        with suppress(OSError, psutil.Error):
            return psutil.Process(pid) if os.getsid(pid) == session else None

    return find


def msdf_command(*arguments, **options):
    return Command(sys.executable, "-m", "msdf", *arguments, **options)
