"""Opens MLflow's web interface on a study."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from msdf.config.secrets import redact
from msdf.environment import NO_TELEMETRY
from msdf.errors import UserError
from msdf.files import read_json
from msdf.study.folder import StudyFolder
from msdf.tracking.store import own_uri, tracking_uri


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [5000, 0]:
        with socket.socket() as probe, suppress(OSError, OverflowError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return probe.getsockname()[1]
    raise UserError(f"Port {wanted} is not free. Give another with --port.")


def open_ui(folder: StudyFolder, port: int | None, say: Callable[[str], Any]) -> None:
    """Serves on loopback until interrupted. A study on a tracking server needs only its address."""
    header = folder.header()
    known = read_json(folder.summary).get("mlflow", {}) if folder.summary.exists() else {}
    own = (folder.out / "mlflow.db").exists() and known.get("tracking_uri", "mlflow.db").endswith("mlflow.db")
    uri = own_uri(folder.out) if own else known.get("tracking_uri") or header["job"]["tracking"]["uri"]
    page = f"/#/experiments/{known['experiment_id']}/runs" if known.get("experiment_id") else ""
    if (uri := uri or tracking_uri(None, folder.out)).startswith(("http://", "https://")):
        say(f"This study is on a tracking server: {redact(uri).replace('***@', '').rstrip('/')}{page}")
        return
    if "***" in uri:
        if redact(os.environ.get("MLFLOW_TRACKING_URI", "")) != uri:
            raise UserError(f"A study stores no password. Set MLFLOW_TRACKING_URI to {uri}, with its credentials.")
        uri = os.environ["MLFLOW_TRACKING_URI"]
    port = _free_port(port)
    say(f"MLflow will be at http://127.0.0.1:{port}{page} in a few seconds. Ctrl-C stops it.")
    # The store goes by the environment, where other users of the machine cannot read it.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (folder.out / "ui.log").open("w") as log:
        server = psutil.Popen(
            command, env=NO_TELEMETRY | os.environ | settings, cwd=folder.out, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            if server.wait():
                raise UserError(f"MLflow's server stopped. Its log is {log.name}.")
        except KeyboardInterrupt:
            pass
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.terminate()
