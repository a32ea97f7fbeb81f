"""Opens MLflow's web interface on a study."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from msdf.config.secrets import public_uri
from msdf.environment import NO_TELEMETRY
from msdf.errors import UserError
from msdf.files import read_json
from msdf.search.folder import StudyFolder
from msdf.search.snapshot import snapshot
from msdf.search.storage import read_trials
from msdf.tracking.store import (
    OWN_STORE,
    check_uri,
    holds_run,
    is_made,
    own_uri,
    prepare_sqlite,
    sqlite_file,
    tracking_uri,
)
from msdf.tracking.views import MOST_COMPARED, comparison_page, trials_page

_LOG = "ui.log"


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [5000, 0]:
        with socket.socket() as probe, suppress(OSError, OverflowError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return probe.getsockname()[1]
    raise UserError(f"Port {wanted} is not free. Give another with --port.")


def open_ui(folder: StudyFolder, port: int | None, say: Callable[[str], Any]) -> None:
    """Serves on loopback until interrupted. A study on a tracking server needs only its address."""
    named = folder.header()["job"]["tracking"]["uri"]
    known = read_json(folder.summary).get("mlflow", {}) if folder.summary.exists() else {}
    uri = _store_of(folder.out, known.get("tracking_uri") or named, known.get("parent_run_id"))
    if uri.startswith(("http://", "https://")):
        server_address = public_uri(uri).replace("***@", "").rstrip("/")
        say("This study is on a tracking server.")
        _say_addresses(server_address, folder, known, say)
        return
    if "***" in uri:
        if public_uri(os.environ.get("MLFLOW_TRACKING_URI", "")) != uri:
            raise UserError(f"A study stores no password. Set MLFLOW_TRACKING_URI to {uri}, with its credentials.")
        uri = os.environ["MLFLOW_TRACKING_URI"]
    check_uri(uri)
    port = _free_port(port)
    say("Starting MLflow.")
    if store := sqlite_file(uri):
        if uri != own_uri(folder.out) and not store.exists():
            raise UserError(f"This study's store, '{store}', is gone. Run the study's command again to rebuild it.")
        prepare_sqlite(store)
    with suppress(KeyboardInterrupt), _server(uri, port, folder.out) as server:
        while server.poll() is None and not _listens(port):
            time.sleep(0.2)
        if server.poll() is None:
            _say_addresses(f"http://127.0.0.1:{port}", folder, known, say)
            say("MLflow is there until Ctrl-C.")
        if server.wait():
            raise UserError(f"MLflow's server stopped. Its log is {folder.out / _LOG}.")


def _say_addresses(server: str, folder: StudyFolder, known: dict[str, Any], say: Callable[[str], Any]) -> None:
    if not folder.mlflow_runs.exists():  # the study is of 0.1.0, or has not reached MLflow yet
        say("For a view of this study alone, run its command again, and then this one.")
        say(f"All runs: {server}{trials_page(known['experiment_id']) if known.get('experiment_id') else ''}")
        return
    listed, view = read_json(folder.mlflow_runs), snapshot(folder, read_trials(folder.record))
    say(f"The trials, best first: {server}{trials_page(listed['experiment_id'], listed['view'])}")
    metric, runs = view.job.metric, listed["runs"]
    scores = {runs.get(str(trial.number)): trial.last_score(metric) for trial in view.trials}
    merits = {run: view.task.merit(metric, score) for run, score in scores.items() if run and score is not None}
    if len(best := sorted(merits, key=lambda run: -merits[run])[:MOST_COMPARED]) > 1:
        which = "Their comparison" if len(best) == len(merits) else f"A comparison of the best {len(best)}"
        say(f"{which}: {server}{comparison_page(listed['experiment_id'], best)}")


def _store_of(out: Path, recorded: str | None, parent_id: str | None) -> str:
    """The store's URI. A moved folder has recorded its own store at the old place, so look inside it first."""
    uri, own = tracking_uri(recorded, out), out / OWN_STORE
    may_be_own = not recorded or ((store := sqlite_file(uri)) and store.name == OWN_STORE)
    if may_be_own and is_made(own) and (not parent_id or holds_run(own, parent_id)):
        return own_uri(out)
    return uri


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _server(uri: str, port: int, out: Path) -> Iterator[psutil.Popen]:
    # The URI may hold a password. Other users can read a command line, but not the environment.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (out / _LOG).open("a") as log:
        server = psutil.Popen(command, env=NO_TELEMETRY | os.environ | settings, cwd=out, stdout=log, stderr=log)
    try:
        yield server
    finally:
        processes = []
        with suppress(psutil.NoSuchProcess):
            processes = [*server.children(recursive=True), server]
        for stop in ("terminate", "kill"):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, stop)()
            processes = psutil.wait_procs(processes, timeout=5)[1]
