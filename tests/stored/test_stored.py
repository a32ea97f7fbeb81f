"""What msdf 0.1.0 stored must open, resume and predict the same. Never remake first_study/ or the archive."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import msdf
from tests.support.whole import assert_whole, finished_trials, summary_of

HERE = Path(__file__).parent
with tarfile.open(HERE / "format_1.tar.xz") as archive:
    EXPECTED = json.load(archive.extractfile("./expected.json"))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    shutil.unpack_archive(HERE / "format_1.tar.xz", folder := tmp_path_factory.mktemp("format_1"), filter="data")
    return folder


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch, in_process):
    """The working directory of the user who ran the stored commands, in another place."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored"))


def test_the_first_study_gives_its_report_and_its_predictions(tmp_path):
    out = shutil.copytree(HERE / "first_study", tmp_path / "out")
    best = summary_of(out)["best"]
    assert f"{100 * best['test']['macro_f1']:.2f}" in msdf.report(out).read_text()
    texts = [row["text"] for row in pq.read_table(out / "rows.parquet").to_pylist() if row["split"] == "test"]
    then = np.load(out / "predictions" / f"{best['trial']}-test.npy")
    np.testing.assert_allclose(msdf.load(out).predict_proba(texts), then, atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_saved_model_predicts_what_it_did(unpacked, name):
    model = msdf.load(unpacked / "models" / name, trust_code=name == "own")
    np.testing.assert_allclose(model.predict_proba(EXPECTED["texts"]), EXPECTED["models"][name], atol=2e-5)


def test_the_same_command_ends_a_stopped_search_as_if_it_had_never_stopped(stored):
    (out,) = Path("runs").iterdir()
    before = finished_trials(out)
    assert "unfinished" in msdf.report(out).read_text()
    assert msdf.tune(*EXPECTED["search"])["out"] == str(out)
    summary = assert_whole(out, 4)
    assert finished_trials(out).items() > before.items()
    for line, then in zip(summary["history"], EXPECTED["unbroken"], strict=True):
        assert (line["state"], line["params"]) == (then["state"], then["params"])
        assert line["validation"] == (then["validation"] and pytest.approx(then["validation"], abs=1e-5))
    msdf.tune(*EXPECTED["search"], "search.trials=5", out=out)
    assert_whole(out, 5)


def test_a_finished_ablation_trains_nothing_again_and_takes_more_seeds(stored):
    before, then = finished_trials("ablation"), summary_of("ablation")
    again = msdf.ablate(*EXPECTED["ablation"], out="ablation")
    assert finished_trials("ablation") == before
    for key in ("name", "mean", "std", "delta", "seeds"):
        assert [each[key] for each in again["variants"]] == [each[key] for each in then["variants"]]
    more = msdf.ablate(*EXPECTED["ablation"], "ablation.seeds=3", out="ablation")
    assert [each["paired"] for each in more["variants"]] == [3, 3, 3]
    assert len(finished_trials("ablation")) == 9 and finished_trials("ablation").items() > before.items()


SERVE = """
import json, sys, mlflow
answer = mlflow.pyfunc.load_model("models:/stored/1").predict({"text": sys.argv[1:]})
print(json.dumps([sys.modules["msdf"].__file__, answer["confidence"].tolist()]))
"""


def test_a_registered_model_loads_through_msdf_and_through_mlflow(stored, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('ablation/mlflow.db').resolve()}")
    texts = ["apple pear plum", "the old saw"]
    expected = msdf.load("ablation").predict_proba(texts)
    np.testing.assert_allclose(msdf.load("models:/stored/1").predict_proba(texts), expected, atol=1e-6)
    served = subprocess.run([sys.executable, "-c", SERVE, *texts], stdout=subprocess.PIPE, text=True, check=True)
    package, confidences = json.loads(served.stdout.splitlines()[-1])
    assert package != msdf.__file__  # the model's own copy
    np.testing.assert_allclose(confidences, expected.max(1), atol=2e-5)


def test_a_trials_job_file_reruns_it(stored):
    then = summary_of("search")["history"][0]
    job = Path("search/trials/0.yaml")
    rerun = msdf.train(job, "data.train=rows.csv", "model.encoder=encoder", out="again")
    assert rerun["best"]["validation"] == pytest.approx(then["validation"], abs=1e-5)
