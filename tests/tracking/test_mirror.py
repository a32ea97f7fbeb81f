"""The mirror against a real MLflow server, behind a relay that plays the outages."""

import select
import socket
import socketserver
import sys
import threading
from contextlib import suppress

import pytest

import msdf
from tests.support.in_process import at
from tests.support.processes import Command, free_port, is_listening, until
from tests.support.whole import assert_whole, files_holding, finished_trials

pytestmark = pytest.mark.usefixtures("in_process")
SECRET = "hunter2-of-the-tests"


@pytest.fixture(scope="module")
def server_port(tmp_path_factory):
    port = free_port()
    arguments = ["-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env, folder = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, tmp_path_factory.mktemp("server")
    with Command(sys.executable, *arguments, "--backend-store-uri=sqlite:///server.db", env=env, cwd=folder) as server:
        server.until(lambda: is_listening(port))
        yield port


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        state, lose_reply = self.server, False
        with socket.create_connection(("127.0.0.1", state.target)) as server, suppress(OSError):
            while True:
                source = select.select([self.request, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)) or state.down or (lose_reply and source is server):
                    state.refused += state.down
                    return
                if source is self.request and (path := next((each for each in state.lose if each in data), None)):
                    lose_reply = not state.lose.remove(path)
                state.created += data.count(b"/runs/create")
                (server if source is self.request else self.request).sendall(data)


@pytest.fixture
def relay(server_port, monkeypatch):
    monkeypatch.setattr("msdf.tracking.mirror._RETRY_S", 0.2)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.target, relay.down, relay.lose = True, server_port, False, []
        relay.refused = relay.created = 0
        relay.uri = f"http://someone:{SECRET}@127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def job(quick, relay, tmp_path):
    return [*quick, "model.arch=cls", "search.trials=4", f"tracking.uri={relay.uri}", f"out={tmp_path}/out"]


def test_down_from_the_start_it_catches_up_on_the_next_run(job, relay, tmp_path, capsys):
    relay.down = True
    summary = msdf.tune(*job)
    assert summary["status"] == "finished" and summary["mlflow"]["error"]
    kept = finished_trials(tmp_path / "out")

    relay.down = False
    msdf.tune(*job)
    assert_whole(tmp_path / "out", 4, relay.uri)
    assert finished_trials(tmp_path / "out") == kept
    printed = str(capsys.readouterr())
    assert "MLflow is behind" in printed and SECRET not in printed
    assert not files_holding(SECRET, tmp_path.parent)


def test_down_midway_and_losing_replies_it_catches_up_in_the_same_run(job, relay, tmp_path):
    def go_down():
        until(lambda: relay.created >= 2, "a trial's run")
        relay.down = True

    def come_back():
        until(lambda: relay.refused, "the mirror to meet the outage")
        relay.lose += [b"/runs/create", b"/runs/log-batch", b"/runs/update"]  # each arrives, and seems not to
        relay.down = False
        until(lambda: not relay.lose, "the mirror to try again")

    with at(1, "started", go_down), at(3, "started", come_back):
        msdf.tune(*job)
    assert_whole(tmp_path / "out", 4, relay.uri)
