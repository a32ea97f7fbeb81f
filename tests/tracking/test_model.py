import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import msdf
from msdf.tracking.store import import_mlflow
from tests.serving.studies import command, study

mlflow = import_mlflow()
TEXTS = ["apple pear plum", "", "null", "the old saw, 雪"]


@pytest.fixture(scope="module")
def logged(tmp_path_factory, quick):
    """A study run twice, in a uv project. The first upload of its model breaks off."""
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    home, upload, failures = tmp_path_factory.mktemp("logged"), LocalArtifactRepository.log_artifacts, [OSError()]
    for name in ("uv.lock", "pyproject.toml"):
        (home / name).touch()

    def unsteady(*arguments):
        if failures:
            raise failures.pop()
        return upload(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(LocalArtifactRepository, "log_artifacts", unsteady)
        runs = [study(msdf.train, home / "out", *quick, "tracking.register_as=Bob's topics") for _ in range(2)]
    first, again = (summary["mlflow"] for summary in runs)
    client = mlflow.MlflowClient(first["tracking_uri"], first["tracking_uri"])
    models = client.search_logged_models([first["experiment_id"]])
    files = Path(models[0].artifact_location.removeprefix("file://"))
    return SimpleNamespace(out=home / "out", first=first, again=again, client=client, models=models, files=files)


def test_one_model_and_one_version_however_often_it_is_tried(logged):
    [model], [version] = logged.models, logged.client.search_model_versions()
    assert logged.first == logged.again
    assert (logged.first["model_uri"], model.status) == (f"models:/{model.model_id}", "READY")
    assert (logged.first["registered_uri"], version.source) == ("models:/Bob's topics/1", model.artifact_location)
    assert not (logged.out.parent / "mlflow.db").exists()  # MLflow's default store
    outputs = logged.client.get_run(logged.first["parent_run_id"]).outputs.model_outputs
    assert [output.model_id for output in outputs] == [model.model_id]


def test_it_has_a_signature_and_neither_a_pickle_nor_the_projects_lock(logged):
    signature = mlflow.models.Model.load(logged.files).signature
    columns = [(column.name, column.type.name) for column in (*signature.inputs, *signature.outputs)]
    assert columns == [(0, "string"), ("text", "string"), ("label", "string"), ("confidence", "double")]
    assert not {path.suffix for path in logged.files.rglob("*")} & {".pkl", ".pt", ".bin", ".pyc", ".lock"}


def test_predict_takes_each_kind_of_uri(logged, sample_file, monkeypatch):
    assert "set MLFLOW_TRACKING_URI" in command("predict", logged.first["model_uri"], sample_file).err
    monkeypatch.setenv("MLFLOW_TRACKING_URI", logged.first["tracking_uri"])
    logged.client.set_registered_model_alias("Bob's topics", "live", "1")
    expected = command("predict", logged.out, sample_file)
    assert len(expected.rows) == 300
    by_run = f"runs:/{logged.first['parent_run_id']}/model"
    for uri in (logged.first["model_uri"], logged.first["registered_uri"], "models:/Bob's topics@live", by_run):
        assert command("predict", uri, sample_file).out == expected.out
    assert command("predict", logged.files, sample_file).out == expected.out
    assert "MLflow cannot give models:/other/1" in command("predict", "models:/other/1", sample_file).err


def test_mlflows_own_loader_takes_texts_in_each_usual_form(logged, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # it adds the model's copy of the code
    served, expected = mlflow.pyfunc.load_model(str(logged.files)), msdf.load(logged.out).predict(TEXTS)
    for texts in (pd.DataFrame({"text": TEXTS}), {"text": TEXTS}, [{"text": text} for text in TEXTS], TEXTS):
        assert served.predict(texts)["label"].tolist() == expected
    assert served.predict(pd.DataFrame({"id": list("abcd"), "text": TEXTS}))["label"].tolist() == expected
    table = served.predict(TEXTS, params={"probabilities": True})
    assert list(table) == ["label", "confidence", "p_fruit", "p_tool", "p_weather"]
    assert table.iloc[:, 2:].to_numpy() == pytest.approx(msdf.load(logged.out).predict_proba(TEXTS))


def installed_by(lines):
    """The distributions that pip would install for these requirements."""
    seen, wanted = set(), [(Requirement(line), "") for line in lines]
    while wanted:
        requirement, for_extra = wanted.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": for_extra}):
            continue
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                wanted += [(Requirement(line), extra) for line in metadata.requires(requirement.name) or []]
    return {name for name, _ in seen}


def environment_of(requirements, folder):
    """Variables under which Python finds only what the requirements install, and not this checkout's msdf."""
    allowed = installed_by(requirements.read_text().splitlines())
    owners = metadata.packages_distributions()
    hidden = {module for module, names in owners.items() if not allowed & set(map(canonicalize_name, names))}
    hidden = sorted(hidden - {"msdf", "__pycache__", "_distutils_hack"})
    assert {"ray", "optuna", "datasets"} <= set(hidden)
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
        f"sys.path[:] = [path for path in sys.path if path != {str(Path(msdf.__file__).parents[1])!r}]\n"
    )
    return {"PYTHONPATH": str(folder), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.slow
def test_a_real_server_answers_with_only_the_listed_requirements(logged, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | environment_of(logged.files / "requirements.txt", tmp_path)
    variables |= {"MLFLOW_TRACKING_URI": logged.first["tracking_uri"], "HF_HUB_OFFLINE": "1"}
    serve = [sys.executable, "-m", "mlflow", "models", "serve", "-m", logged.first["registered_uri"]]
    serve += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(body):
        url, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120) as answer:
            return json.load(answer)["predictions"]

    with subprocess.Popen(serve, env=variables, cwd=tmp_path, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 180
            while not is_listening(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            answers = ask({"inputs": {"text": TEXTS}})
            assert ask({"dataframe_records": [{"text": text} for text in TEXTS]}) == answers
            assert ask({"inputs": TEXTS}) == answers
            assert ask({"inputs": TEXTS, "params": {"probabilities": True}})[0].keys() > {"p_fruit", "p_tool"}
        finally:
            if server.poll() is None:
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    process.send_signal(signal.SIGKILL)
    model = msdf.load(logged.out)
    assert [answer["label"] for answer in answers] == model.predict(TEXTS)
    assert [answer["confidence"] for answer in answers] == pytest.approx(model.predict_proba(TEXTS).max(1), abs=1e-6)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
