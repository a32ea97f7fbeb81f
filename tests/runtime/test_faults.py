"""Trials that go wrong on real workers, and drivers that are interrupted or killed."""

import os
import random
import signal
import time
from types import SimpleNamespace

import pytest

import msdf
from msdf.search.folder import Checkpoints
from tests.support.faults import Faults, by_fault
from tests.support.faulty_head import AT_STEP
from tests.support.processes import msdf_command, until
from tests.support.whole import assert_whole, files_holding, finished_trials, runs_of, select, summary_of

FAULTS = ("none", "hang", "nan", "raise", "large", "huge", "die")
SECRET = "hunter2-of-the-tests"


@pytest.fixture(scope="module")
def study(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("faults")
    faults, out = Faults(folder), folder / "out"
    job = [*quick, *faults.search(*FAULTS), "recovery.stall_minutes=0.4", f"tracking.uri=sqlite:///{folder}/mlflow.db"]
    env = {"MLFLOW_TRACKING_URI": f"http://someone:{SECRET}@127.0.0.1:1"}  # only for the head to quote
    with msdf_command("tune", *job, f"out={out}", env=env, cwd=folder) as command:
        for trials in range(1, len(FAULTS) + 1):  # each trial gets the whole patience
            command.until(lambda trials=trials: len(finished_trials(out)) >= trials)
            command.note_sockets()
        assert command.wait() == 0
        trials = by_fault(assert_whole(out, len(FAULTS)))
        yield SimpleNamespace(folder=folder, faults=faults, trials=trials, command=command)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan", "Diverged: the training loss became nan"),
        ("raise", "ValueError: a bug in the head"),
        ("hang", "Hung: no progress for 0.4 minutes"),
        ("huge", "can't allocate memory"),
    ],
)
def test_a_faulty_trial_fails_with_its_cause(study, fault, cause):
    assert study.trials[fault]["state"] == "failed"
    assert cause in study.trials[fault]["error"]


def test_short_of_memory_a_trial_takes_its_whole_batch_in_parts(study):
    assert study.trials["large"]["state"] == "complete"
    assert [rows for rows, *_ in study.faults.calls("large")] == [16, 8] + [4] * (2 * 240 // 4)


def test_a_killed_workers_trial_goes_on_from_its_checkpoint_to_the_same_result(study):
    assert len(study.faults.calls("die")) == 25 + (30 - 20)
    assert study.trials["die"]["validation"] == study.trials["none"]["validation"]


def test_a_credential_that_a_trial_quotes_is_kept_nowhere(study):
    assert "http://***@127.0.0.1:1" in study.trials["raise"]["error"]
    assert not files_holding(SECRET, study.folder)
    assert SECRET not in study.command.output


def test_its_sockets_are_on_loopback_and_its_processes_and_scratch_end_with_it(study):
    assert {address.is_loopback for address in study.command.addresses} == {True}
    assert study.command.ray_folders and not study.command.leftovers()


@pytest.mark.slow
def test_a_study_outlives_signals_a_second_driver_and_kills(quick, tmp_path):
    faults, out, moments = Faults(tmp_path), tmp_path / "out", random.Random(0)
    job = [*quick, *faults.search("none", "wait", *(f"none-{n}" for n in range(10))), f"out={out}"]
    job += ["resources.concurrent_trials=1", "resources.cpus_per_worker=1"]

    for stop in (signal.SIGINT, signal.SIGTERM):
        with msdf_command("tune", *job) as driver:
            driver.until(faults.waiting)
            driver.until(lambda: len(select(out / "mlflow.db", "select 1 from runs where status = 'RUNNING'")) == 2)
            with pytest.raises(msdf.UserError, match="Another msdf command is running"):
                msdf.tune(*job)
            os.killpg(driver.process.pid, stop)  # to Ray's processes too, as from a terminal or from `timeout`
            assert driver.wait() == 130
            assert "Run the same command again" in driver.output and "Traceback" not in driver.output
            until(lambda: not driver.family(), "Ray to end")
        assert summary_of(out)["status"] == "stopped"
        parent, children = runs_of(out)
        assert "RUNNING" not in {run.info.status for run in [parent, *children]}
        faults.start_over(out)

    faults.go()
    kept = finished_trials(out)
    for _ in range(2):
        with msdf_command("tune", *job) as driver:
            driver.until(lambda before=kept: len(finished_trials(out)) > len(before) or len(before) == 12)
            driver.family()
            time.sleep(moments.uniform(0, 0.5))
            driver.process.kill()
            until(lambda: not driver.family(), "Ray to end with its driver")
        assert finished_trials(out).items() >= kept.items()
        kept = finished_trials(out)

    with msdf_command("tune", *job) as driver:
        assert driver.wait() == 0
    trials = by_fault(assert_whole(out, 12))
    assert finished_trials(out).items() >= kept.items()
    assert all(line["validation"] == trials["none"]["validation"] for line in trials.values())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stopped_trial_goes_on_from_the_step_it_had_reached(quick, tmp_path, workers):
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("none", "wait"), "recovery.checkpoint_minutes=10", f"out={out}"]
    job += ["resources.concurrent_trials=1", "resources.cpus_per_worker=1", f"resources.workers_per_trial={workers}"]
    with msdf_command("tune", *job) as driver:
        driver.until(faults.waiting)
        driver.process.terminate()  # and then its group, as `timeout` does
        time.sleep(0.05)
        os.killpg(driver.process.pid, signal.SIGTERM)
        driver.until(lambda: "Saving the running trials" in driver.output)
        time.sleep(3)  # for the request to reach the worker, which is held in its step
        faults.go()
        assert driver.wait() == 130
    assert Checkpoints(out).latest_step(1) == AT_STEP

    with msdf_command("tune", *job) as driver:
        assert driver.wait() == 0
    trials = by_fault(assert_whole(out, 2))
    assert len(faults.calls("wait")) == len(faults.calls("none")) == 30 * workers
    assert trials["wait"]["validation"] == trials["none"]["validation"]
