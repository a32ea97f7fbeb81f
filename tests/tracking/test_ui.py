import json
import re
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest

import msdf
from msdf.files import write_json
from msdf.search.folder import StudyFolder
from msdf.tracking.store import tracking_uri


def study_on(uri, out):
    StudyFolder(out).begin({}, job={"tracking": {"uri": None}})
    write_json(out / "summary.json", {"mlflow": {"tracking_uri": uri, "experiment_id": "7"}})
    return out


@pytest.mark.slow
def test_ui_serves_a_moved_study_on_loopback_and_leaves_no_process(quick, in_process, tmp_path):
    summary = msdf.train(*quick, "train.epochs=1", out=tmp_path / "first", quiet=True)
    out = (tmp_path / "first").rename(tmp_path / "my study 100%")
    with psutil.Popen([sys.executable, "-m", "msdf", "ui", str(out)], stdout=subprocess.PIPE, text=True) as ui:
        try:
            address = next(found[0] for line in ui.stdout if (found := re.search(r"http://127.0.0.1:\d+", line)))
            url = f"{address}/api/2.0/mlflow/runs/get?run_id={summary['mlflow']['parent_run_id']}"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
                assert json.load(answer)["run"]["info"]["status"] == "FINISHED"
            url = f"{address}/get-artifact?path=report.html&run_id={summary['mlflow']['parent_run_id']}"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
                assert answer.read() == (out / "report.html").read_bytes()
            family = ui.children(recursive=True)
            sockets = [each for process in family for each in process.net_connections()]
            assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        finally:
            ui.terminate()
        assert ui.wait(60) == 0
    assert list(tmp_path.iterdir()) == [out]
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_study_on_a_server_is_given_its_address(tmp_path, capsys):
    msdf.ui(study_on("http://***@127.0.0.1:5000/", tmp_path))
    assert capsys.readouterr().out.endswith(" http://127.0.0.1:5000/#/experiments/7/runs\n")


def test_a_store_with_a_password_asks_for_it(tmp_path):
    with pytest.raises(msdf.UserError, match="Set MLFLOW_TRACKING_URI"):
        msdf.ui(study_on("postgresql://***@127.0.0.1/mlflow", tmp_path))


def test_a_store_that_is_gone_is_not_made_again_in_its_old_place(tmp_path):
    with pytest.raises(msdf.UserError, match="is gone"):
        msdf.ui(study_on(f"sqlite:///{tmp_path}/old/mlflow.db", tmp_path))
    assert not (tmp_path / "old").exists()


def test_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(msdf.UserError, match="is not free"):
        msdf.ui(study_on(None, tmp_path), taken.getsockname()[1])


def test_a_relative_store_is_named_by_its_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tracking_uri("sqlite:///all.db", tmp_path / "out") == f"sqlite:///{tmp_path}/all.db"
    assert tracking_uri("sqlite:////srv/all.db", tmp_path / "out") == "sqlite:////srv/all.db"
