"""Stores and registries that a job or the environment names."""

import sys
from contextlib import ExitStack

import pytest

import msdf
from msdf.tracking.store import import_mlflow
from tests.support.processes import Command
from tests.support.whole import select

pytestmark = pytest.mark.usefixtures("in_process")
mlflow = import_mlflow()
TEXTS = ["apple pear plum", "the old saw"]
OPENER = """
import pathlib, sys, time
from msdf.tracking.store import connect, open_experiment
print("ready")
while not pathlib.Path("go").exists():
    time.sleep(0.01)
print("experiment", open_experiment(connect(sys.argv[1]), "msdf").experiment_id)
"""


@pytest.fixture
def job(quick, tmp_path):
    return [*quick, "train.epochs=1", "model.arch=cls", "tracking.register_as=m", f"out={tmp_path}/out"]


def assert_loads(uri, out):
    assert msdf.load(uri).predict_proba(TEXTS).tolist() == msdf.load(out).predict_proba(TEXTS).tolist()


def test_in_a_ray_job_a_relative_store_and_its_artifacts_last_and_can_be_moved(job, tmp_path, monkeypatch):
    (working := tmp_path / "runtime_resources/job").mkdir(parents=True)
    monkeypatch.chdir(working)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "1"}}}')
    monkeypatch.setenv("MSDF_HOME", str(tmp_path / "home"))
    summary = msdf.train(*job, "tracking.uri=sqlite:///all.db", "tracking.experiment=Default", quiet=True)
    assert summary["mlflow"]["tracking_uri"] == f"sqlite:///{tmp_path}/home/all.db"
    assert (tmp_path / "home/mlartifacts" / summary["mlflow"]["parent_run_id"] / "artifacts/report.html").exists()

    monkeypatch.setenv("MSDF_HOME", str((tmp_path / "home").rename(tmp_path / "moved")))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///all.db")
    assert_loads("models:/m/1", tmp_path / "out")
    assert not list(working.iterdir())


@pytest.mark.slow
def test_a_new_store_survives_a_kill_in_its_migration_and_two_who_open_it_at_once(tmp_path):
    (theirs := tmp_path / ".partial-of-mine-all.db").touch()
    with ExitStack() as stack:
        command = (sys.executable, "-c", OPENER, f"sqlite:///{tmp_path}/all.db")
        (early := tmp_path / "early").mkdir()
        killed, *others = (stack.enter_context(Command(*command, cwd=cwd)) for cwd in (early, tmp_path, tmp_path))
        for each in others:
            each.until(lambda each=each: "ready" in each.output)
        (early / "go").touch()
        killed.until(lambda: any(select(file, "select * from alembic_version") for file in tmp_path.glob("*all.db")))
        killed.kill()
        (tmp_path / "go").touch()
        for each in others:
            assert each.wait() == 0 and "experiment 1\n" in each.output
    assert list(tmp_path.glob(".partial-*")) == [theirs]


def test_a_registry_of_its_own_is_used_to_register_and_to_load(job, new_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := new_store(tmp_path / "registry.db"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", new_store(tmp_path / "all.db"))
    for _ in range(2):
        mirror = msdf.train(*job, quiet=True)["mlflow"]
        assert (mirror["registry_uri"], mirror["registered_uri"]) == (registry, "models:/m/1")
    assert select(tmp_path / "registry.db", "select name, version from model_versions") == [("m", 1)]
    assert select(tmp_path / "all.db", "select count(*) from model_versions") == [(0,)]
    assert_loads("models:/m/1", tmp_path / "out")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    assert_loads("models:/m/1", tmp_path / "out")
    assert not (tmp_path / "mlflow.db").exists()  # MLflow's default store


@pytest.mark.parametrize(
    ("location", "module", "remedy"),
    [
        ("s3://bucket/runs", "boto3", r"msdf\[s3\].*pip install boto3$"),
        ("gs://bucket/runs", "google.cloud.storage", r"msdf\[gcs\].*pip install google-cloud-storage$"),
        ("wasbs://runs@account.blob.core.windows.net/", "azure.storage.blob", r"msdf\[azure\].*azure-storage-blob"),
    ],
)
def test_a_package_for_the_artifacts_is_named_before_training(
    location, module, remedy, job, new_store, tmp_path, monkeypatch
):
    mlflow.MlflowClient(uri := new_store(tmp_path / "all.db")).create_experiment("msdf", location)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(msdf.UserError, match=remedy):
        msdf.train(*job, f"tracking.uri={uri}", quiet=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", ["tracking.uri", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
@pytest.mark.parametrize(
    ("uri", "remedy"),
    [
        ("postgresql+psycopg2://ada:s3 cr3t@127.0.0.1/runs", "pip install psycopg2-binary"),
        ("mysql+pymysql://ada:s3 cr3t@127.0.0.1/runs", "pip install pymysql"),
        ("postgresql://ada:s3@x:cr3t@127.0.0.1/runs", "SQLAlchemy cannot read"),
        ("azureml://127.0.0.1/mlflow/v1.0", "pip install azureml-mlflow"),
        ("s3://bucket/runs", "MLflow has no plugin"),
        ("file:mlruns", "MLFLOW_ALLOW_FILE_STORE=true"),
        ("./mlruns", "a folder"),
    ],
)
def test_a_store_that_cannot_work_is_refused_at_the_start(source, uri, remedy, job, monkeypatch):
    for driver in ("psycopg2", "pymysql"):
        monkeypatch.setitem(sys.modules, driver, None)
    if source == "tracking.uri":
        job.append(f"{source}={uri}")
    else:
        monkeypatch.setenv(source, uri)
    with pytest.raises(msdf.UserError, match=f"{source}.*{remedy}") as raised:
        msdf.check(*job)
    assert "cr3t" not in str(raised.value)


def test_a_folder_is_a_store_for_one_who_opts_in(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "my runs")
    mirror = msdf.train(*job, quiet=True)["mlflow"]
    assert (mirror["tracking_uri"], mirror["error"]) == ((tmp_path / "my runs").as_uri(), None)
    assert_loads("models:/m/1", tmp_path / "out")
