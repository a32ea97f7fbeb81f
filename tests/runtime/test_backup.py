import shutil
import sys
from pathlib import Path

import pytest
from pyarrow import fs

import msdf
from msdf.runtime.backup import Backup
from msdf.search.folder import StudyFolder
from tests.support.faults import Faults, by_fault
from tests.support.in_process import at, interrupt
from tests.support.processes import Command, free_port, is_listening, until
from tests.support.whole import assert_whole, files_holding, finished_trials

pytestmark = pytest.mark.usefixtures("in_process")
SECRET = "not-a-real-secret-key"


def s3_uri(port, bucket="bucket"):
    return f"s3://key:{SECRET}@{bucket}/team?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


@pytest.fixture(scope="module")
def s3_port():
    port = free_port()
    with Command(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port) as server:
        server.until(lambda: is_listening(port))
        fs.FileSystem.from_uri(s3_uri(port) + "&allow_bucket_creation=true")[0].create_dir("bucket")
        yield port


@pytest.fixture
def job(quick):
    return [*quick, "model.arch=cls", "train.epochs=1", "search.trials=2", "search.prune=false"]


@pytest.mark.parametrize("kind", [pytest.param("path", marks=pytest.mark.slow), "s3"])
def test_a_lost_folder_comes_back_and_its_trial_goes_on_from_its_checkpoint(kind, quick, tmp_path, request, capsys):
    storage = str(tmp_path / "shared") if kind == "path" else s3_uri(request.getfixturevalue("s3_port"))
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("none", "none-again"), f"recovery.storage={storage}"]
    with at(1, "finished", interrupt), pytest.raises(KeyboardInterrupt):
        msdf.tune(*job, out=out)
    kept = finished_trials(out)
    shutil.rmtree(out)

    trials = by_fault(msdf.tune(*job, out=out))
    assert_whole(out, 2)
    assert finished_trials(out).items() > kept.items()
    assert len(faults.calls("none-again")) == 30 + 10
    assert trials["none-again"]["validation"] == trials["none"]["validation"]
    assert not files_holding(SECRET, tmp_path) and SECRET not in str(capsys.readouterr())

    # The backup is a study's folder in its own right.
    (copy := tmp_path / "copy").mkdir()
    files, root = fs.FileSystem.from_uri(storage)
    fs.copy_files(f"{root}/out", str(copy), source_filesystem=files)
    assert not list(copy.glob("checkpoints/*"))
    assert finished_trials(copy) == finished_trials(out)
    assert (copy / "model/model.safetensors").read_bytes() == (out / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_an_old_backup_leaves_one_mlflow_run_for_each_trial(job, tmp_path):
    out, shared, old = tmp_path / "out", tmp_path / "shared", tmp_path / "old"
    job += [f"recovery.storage={shared}", f"tracking.uri=sqlite:///{tmp_path}/mlflow.db"]

    def keep_this_backup():
        until(lambda: finished_trials(shared / "out"))
        shutil.copytree(shared, old, ignore=shutil.ignore_patterns(".partial-*"))

    with at(1, "started", keep_this_backup), pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)  # where MLflow puts a plain store's artifacts
        msdf.tune(*job, "search.trials=4", out=out)
        shutil.rmtree(out)
        msdf.tune(*job, "search.trials=3", f"recovery.storage={old}", out=out)
    assert_whole(out, 3)


@pytest.mark.slow
def test_a_restore_that_was_cut_short_starts_again(job, tmp_path, monkeypatch):
    out, storage = tmp_path / "out", f"recovery.storage={tmp_path}/shared"
    msdf.tune(*job, storage, out=out)
    kept = finished_trials(out)
    shutil.rmtree(out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("msdf.runtime.backup._stamp", lambda path: interrupt())
        msdf.tune(*job, storage, out=out)
    msdf.tune(*job, storage, out=out)
    assert finished_trials(out) == kept

    other = StudyFolder(tmp_path / "other/out")
    other.begin({})
    with pytest.raises(msdf.UserError, match="holds another study named 'out'"):
        Backup(f"{tmp_path}/shared", other).restore()


def test_storage_that_fails_midway_is_told_and_does_not_stop_the_study(job, tmp_path, capsys):
    shared = tmp_path / "shared"

    def unplug():
        until(lambda: (shared / "out/study.db").exists())
        (tmp_path / "file").touch()
        (tmp_path / "link").symlink_to(tmp_path / "file")
        (tmp_path / "link").rename(shared / "out/predictions")

    with at(0, "started", unplug):
        assert msdf.tune(*job, f"recovery.storage={shared}", out=tmp_path / "out")["status"] == "finished"
    assert "The backup is behind" in capsys.readouterr().out
    assert not finished_trials(shared / "out")  # a stored record never names files that are not stored


@pytest.mark.parametrize(
    ("storage", "cause"),
    [("{top}", "inside the study's own folder"), ("{top}/used", "holds other files"), ("ftp://me:pw-1@x/y", "ftp")],
)
def test_storage_that_cannot_be_used_is_refused(storage, cause, tmp_path):
    Path(tmp_path, "used/out").mkdir(parents=True)
    Path(tmp_path, "used/out/notes.txt").touch()
    with pytest.raises(msdf.UserError, match=cause) as refusal:
        Backup(storage.format(top=tmp_path), StudyFolder(tmp_path / "out"))
    assert "pw-1" not in str(refusal.value)


def test_a_missing_bucket_is_told_before_any_training(job, s3_port, tmp_path):
    with pytest.raises(msdf.UserError, match=r"recovery\.storage: cannot use") as refusal:
        msdf.tune(*job, f"recovery.storage={s3_uri(s3_port, 'missing')}", out=tmp_path / "out")
    assert SECRET not in str(refusal.value)
    assert not finished_trials(tmp_path / "out")


def test_an_older_folder_does_not_overwrite_a_backup_that_went_further(job, tmp_path):
    out, old, job = tmp_path / "out", tmp_path / "old", [*job, f"recovery.storage={tmp_path}/shared"]
    msdf.tune(*job, "search.trials=1", out=out)
    shutil.copytree(out, old)
    msdf.tune(*job, out=out)
    shutil.rmtree(out)
    old.rename(out)
    with pytest.raises(msdf.UserError, match="holds 1 finished trials that"):
        msdf.tune(*job, out=out)
    assert len(finished_trials(tmp_path / "shared/out")) == 2
