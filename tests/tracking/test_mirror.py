"""The mirror against a real MLflow server, behind a relay that plays the outages."""

import re
import select
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress

import pytest

import msdf
from msdf.tracking.store import import_mlflow
from tests.support.in_process import at
from tests.support.processes import Command, free_port, is_listening, until
from tests.support.whole import assert_whole, files_holding, finished_trials, runs_of

pytestmark = pytest.mark.usefixtures("in_process")
SECRET = "hunter2-of-the-tests"
NOT_FOUND = b"HTTP/1.1 404 NOT FOUND\r\nContent-Length: 9\r\nConnection: close\r\n\r\nNot Found"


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
            for end in (self.request, server):  # or each of a model's many files waits for an acknowledgement
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([self.request, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)) or state.down or (lose_reply and source is server):
                    state.refused += state.down
                    return
                if source is self.request and state.is_old and re.match(rb"\w+ \S*/(logged-models|outputs)", data):
                    self.request.sendall(NOT_FOUND)
                    while self.request.recv(1 << 16):  # the request's body
                        pass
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
        relay.refused, relay.created, relay.is_old = 0, 0, False
        relay.uri = f"http://someone:my {SECRET}@127.0.0.1:{relay.server_address[1]}"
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

    assert not files_holding(SECRET, tmp_path)
    for name in ("study.json", "summary.json", "model/msdf.json"):  # as 0.1.0 left them
        text = (tmp_path / "out" / name).read_text()
        assert "http://***@" in text
        (tmp_path / "out" / name).write_text(text.replace("***@", f"someone:my {SECRET}@"))
    (tmp_path / "out/ray.log").write_text(f"API request to {relay.uri}/api failed")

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


@pytest.mark.slow
def test_a_server_without_logged_models_gets_the_winner_as_artifacts(job, relay, tmp_path, monkeypatch):
    relay.is_old = True
    first, again = (msdf.tune(*job, "search.trials=1", "tracking.register_as=old")["mlflow"] for _ in range(2))
    assert first == again and (first["error"], first["registered_uri"]) == (None, "models:/old/1")
    assert first["model_uri"].startswith(f"runs:/{first['parent_run_id']}/model-0-")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.uri)
    expected = msdf.load(tmp_path / "out").predict_proba(["apple", "saw"]).tolist()
    for uri in (first["model_uri"], first["registered_uri"]):
        assert msdf.load(uri).predict_proba(["apple", "saw"]).tolist() == expected


def test_a_server_that_keeps_artifacts_in_s3_needs_the_extra(job, relay, monkeypatch):
    import_mlflow().MlflowClient(relay.uri).create_experiment("in s3", "s3://bucket/runs")
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setattr("msdf.tracking.store._SERVER_S", 60)
    with pytest.raises(msdf.UserError, match=r"msdf\[s3\]"):
        msdf.tune(*job, "tracking.experiment=in s3")


def test_a_server_that_never_answers_hardly_delays_training(quick, tmp_path):
    def note_the_time():
        waited.append(time.monotonic() - began)
        silent.close()

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
        patch.setattr("msdf.tracking.mirror._RETRY_S", 0.2)
        uri, waited, began = f"http://127.0.0.1:{silent.getsockname()[1]}", [], time.monotonic()
        with at(0, "started", note_the_time):
            summary = msdf.train(*quick, "model.arch=cls", f"tracking.uri={uri}", out=tmp_path / "out", quiet=True)
    assert summary["status"] == "finished" and waited[0] < 25  # a request's own limit is 30 s


@pytest.mark.slow
def test_the_mark_moves_when_more_trials_find_another_winner(quick, tmp_path):
    search = [*quick, "search.space={train.lr: [1.0e-9, 3.0e-3]}", "search.prune=false", "search.metric=loss"]
    search += ["train.head_lr=1e-9", "train.epochs=6", "model.linear_probe=false"]
    for trials, marks in ((1, ["true"]), (2, [None, "true"])):
        msdf.tune({"train": {"lr": 1e-9}}, *search, f"search.trials={trials}", out=tmp_path)
        assert [run.data.tags.get("msdf.winner") for run in runs_of(tmp_path)[1]] == marks
