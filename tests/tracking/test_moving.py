"""A study's folder is copied and moved, with a store of its own and with a shared one."""

import shutil
from pathlib import Path

import pytest

import msdf
from msdf.tracking.store import import_mlflow
from tests.support.whole import assert_whole

pytestmark = pytest.mark.usefixtures("in_process")
mlflow = import_mlflow()
TEXTS = ["apple pear plum", "the old saw"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def chances(model):
    return msdf.load(model).predict_proba(TEXTS).tolist()


def report_in_mlflow(summary):
    mirror = summary["mlflow"]
    uri = f"runs:/{mirror['parent_run_id']}/report.html"
    return Path(mlflow.artifacts.download_artifacts(uri, tracking_uri=mirror["tracking_uri"])).read_text()


@pytest.fixture
def tune(quick):
    def tune(out, trials, *overrides):
        job = [*quick, "train.epochs=1", "model.arch=cls", "tracking.register_as=m", *overrides]
        summary = msdf.tune(*job, f"search.trials={trials}", out=out, quiet=True)
        assert summary["mlflow"]["error"] is None
        assert report_in_mlflow(summary) == (out / "report.html").read_text()
        return summary

    return tune


def test_with_its_own_store_it_never_touches_its_old_place(tune, tmp_path, monkeypatch):
    first, copy, moved = tmp_path / "a 50%41 雪", tmp_path / "b #?'", tmp_path / "c 100% 雨"
    summary = tune(first, 1)
    expected, before = chances(first), contents(first)
    assert tune(shutil.copytree(first, copy), 2)["mlflow"]["parent_run_id"] == summary["mlflow"]["parent_run_id"]
    assert contents(first) == before

    first.rename(moved)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", summary["mlflow"]["tracking_uri"])
    with pytest.raises(msdf.UserError, match="Has its folder been moved"):
        msdf.load("models:/m/1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved.name}/mlflow.db")
    assert chances("models:/m/1") == chances(summary["mlflow"]["model_uri"]) == expected

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    shutil.rmtree(moved / "mlartifacts")  # the same command brings back what did not come along
    before, last = contents(copy), moved.rename(tmp_path / "d")
    again = tune(last, 1)["mlflow"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", again["tracking_uri"])
    assert (again["registered_uri"], chances("models:/m/1")) == ("models:/m/1", expected)
    assert contents(copy) == before and {*tmp_path.iterdir()} == {copy, last}


@pytest.mark.parametrize("case", ["this version", "runs from 0.1.0", "a copy on another machine"])
@pytest.mark.slow
def test_in_a_shared_store_a_copy_gets_new_runs_and_a_moved_folder_keeps_its_own(
    case, tune, new_store, tmp_path, monkeypatch
):
    uri = new_store(tmp_path / "all.db")
    client, shared, first, copy = mlflow.MlflowClient(uri), f"tracking.uri={uri}", tmp_path / "a", tmp_path / "b"

    def runs(summary):
        mirror = summary["mlflow"]
        condition = f"tags.`mlflow.parentRunId` = '{mirror['parent_run_id']}'"
        return {run.info.run_id for run in client.search_runs([mirror["experiment_id"]], condition)}

    original = tune(first, 1, shared)
    parent, kept = original["mlflow"]["parent_run_id"], runs(original)
    if case == "runs from 0.1.0":
        client.delete_tag(parent, "msdf.folder")
        client.delete_tag(parent, "msdf.host")
    shutil.copytree(first, copy)
    with monkeypatch.context() as patch:
        if case == "a copy on another machine":
            patch.setattr("socket.gethostname", lambda: "another")
            first = first.rename(tmp_path / "out of sight")
        forked = tune(copy, 2, shared)
    assert len(runs(forked) - kept) == 2 and runs(original) == kept
    assert report_in_mlflow(original) == (first / "report.html").read_text()

    moved = tune(first.rename(tmp_path / "c"), 2, shared)
    assert moved["mlflow"]["parent_run_id"] == parent and runs(moved) > kept
    assert len(runs(forked) - runs(moved)) == 2 and not first.exists()


def test_a_copy_that_is_behind_deletes_nothing_though_the_original_has_moved(tune, new_store, tmp_path):
    shared, first = f"tracking.uri={new_store(tmp_path / 'all.db')}", tmp_path / "a"
    tune(first, 1, shared)
    copy = shutil.copytree(first, tmp_path / "b")
    ahead = tune(first, 2, shared)["mlflow"]
    first.rename(tmp_path / "c")
    assert tune(copy, 1, shared)["mlflow"]["parent_run_id"] != ahead["parent_run_id"]
    assert len(mlflow.MlflowClient(ahead["tracking_uri"]).search_runs([ahead["experiment_id"]])) == 3 + 2


def test_restored_on_another_machine_it_goes_on_with_its_runs(tune, new_store, tmp_path, monkeypatch):
    job = [f"tracking.uri={new_store(tmp_path / 'all.db')}", f"recovery.storage={tmp_path}/backups"]
    parent = tune(tmp_path / "old/a", 1, *job)["mlflow"]["parent_run_id"]
    shutil.rmtree(tmp_path / "old")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    tune(tmp_path / "new/a", 1, *job)
    assert assert_whole(tmp_path / "new/a", 1)["mlflow"]["parent_run_id"] == parent
