"""Three studies on the private Ray that msdf starts itself, one after another in one Python process."""

import re
import sys
from types import SimpleNamespace

import pytest

import msdf
from tests.support.faults import Faults, by_fault
from tests.support.processes import Command
from tests.support.whole import assert_whole, finished_trials, runs_of, select, summary_of

pytestmark = pytest.mark.slow
SCRIPT = """
import time, psutil, ray, msdf
search = msdf.tune(*{quick}, "search.trials=6", "resources.cpus_per_worker=1", "search.prune=false", "out=search")
msdf.train("search/trials/5.yaml", "out=again")
msdf.tune(*{quick}, *{team}, "resources.workers_per_trial=2", "out=team")
time.sleep(1)
alive = [child for child in psutil.Process().children(True) if child.status() != "zombie"]
print("left:", alive, ray.is_initialized())
"""
# 240 rows are 14 batches of 17, which two workers share unevenly, and one of 2.
UNEVEN = ["train.batch_size=17", "model.dropout=0", "train.lr=1e-3"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, quick, still_encoder):
    folder = tmp_path_factory.mktemp("embedded")
    (folder / "tmp").mkdir()
    faults = Faults(folder)
    team = [*faults.search("wait", "raise"), *UNEVEN, f"model.encoder={still_encoder}"]
    script = SCRIPT.format(quick=quick, team=team)

    def watch():
        command.note_sockets()
        live = select(folder / "team/mlflow.db", "select 1 from runs where status = 'RUNNING' and name like 'trial%'")
        if faults.waiting() and live:  # the trial goes on only once MLflow shows it running
            faults.go()
        return command.process.poll() is not None

    with Command(sys.executable, "-c", script, cwd=folder, env={"TMPDIR": str(folder / "tmp")}) as command:
        for name in ("search", "again"):  # each study gets the whole patience
            command.until(lambda name=name: watch() or (folder / name / "report.html").exists())
        command.until(watch)
        assert command.wait() == 0
        yield SimpleNamespace(folder=folder, faults=faults, command=command, left=command.leftovers())


def curve_of(trial):
    return [(point["step"], point["train_loss"], point["validation"]["loss"]) for point in trial["curve"]]


def test_the_summary_optuna_and_mlflow_agree(seen):
    assert_whole(seen.folder / "search", 6)


def test_mlflow_has_curves_and_scores_and_no_junk(seen):
    for run in runs_of(seen.folder / "search")[1]:
        others = {key for key in run.data.metrics if not key.startswith(("curve.", "validation."))}
        assert others == {"achieved.macro_f1", "duration_s", "best_epoch", "inference_ms"}
        assert {"curve.train_loss", "curve.fusion_weight"} <= set(run.data.metrics)


def test_a_trial_of_a_warm_worker_gives_the_same_numbers_alone_in_a_new_one(seen):
    warm, new = finished_trials(seen.folder / "search")[5], finished_trials(seen.folder / "again")[0]
    assert (curve_of(new), new["validation"]) == (curve_of(warm), warm["validation"])


def test_two_workers_give_the_scores_of_one(seen, quick, still_encoder, in_process, tmp_path):
    alone = Faults(tmp_path)
    alone.go()
    msdf.tune(*quick, *alone.search("wait", "nan"), *UNEVEN, f"model.encoder={still_encoder}", out=tmp_path / "out")
    one, two = (
        next(trial for trial in finished_trials(out).values() if trial["state"] == "complete")
        for out in (tmp_path / "out", seen.folder / "team")
    )
    assert two["validation"] == pytest.approx(one["validation"], abs=1e-4)
    assert curve_of(two) == [pytest.approx(point, abs=1e-4) for point in curve_of(one)]
    workers = {process for _, process, _ in seen.faults.calls("wait")}
    assert {rows for rows, *_ in seen.faults.calls("wait")} == {9, 8, 1}
    assert sum(rows for rows, process, _ in seen.faults.calls("wait", "eval") if process in workers) == 3 * 30


def test_one_workers_error_fails_its_teams_trial_with_that_cause(seen):
    trials = by_fault(assert_whole(seen.folder / "team", 2))
    assert trials["raise"]["error"].startswith("ValueError: a bug in the head")


def test_every_socket_is_on_loopback(seen):
    assert {address.is_loopback for address in seen.command.addresses} == {True}


def test_nothing_is_left_behind(seen):
    assert "left: [] False" in seen.command.output
    assert len(seen.command.ray_folders) == 3
    assert not seen.left
    assert not list((seen.folder / "tmp").glob("msdf-*"))
    assert {path.name for path in seen.folder.iterdir()} == {"search", "again", "team", "marks", "tmp"}


def test_noise_goes_to_the_log(seen):
    noise = re.compile(r"\bINFO\b|WARNING|Warning|pid=|Traceback|\x1b")
    assert not noise.search(seen.command.output)
    for name in ("search", "again", "team"):
        assert summary_of(seen.folder / name)["status"] == "finished"
        assert "Started a local Ray instance" in (seen.folder / name / "ray.log").read_text()
