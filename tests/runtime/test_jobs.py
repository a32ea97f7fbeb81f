"""One cluster of fixed size with a job server: a head that could train, and workers that come and go."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support.clusters import LocalCluster
from tests.support.faults import Faults, by_fault
from tests.support.processes import Command, free_port
from tests.support.whole import assert_whole, finished_trials, summary_of

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]
PORT = free_port()
SERVER = f"--address=http://127.0.0.1:{PORT}"
CALLER = """
import ray, msdf
ray.init("{address}", runtime_env={{"py_modules": [msdf]}})
msdf.train(*{job}, "resources.workers_per_trial=2", "out=two")
print("held:", [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"])
try:
    msdf.train(*{job}, "resources.workers_per_trial=3", "out=three")
except msdf.UserError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster("--num-cpus=2", "--dashboard-host=127.0.0.1", f"--dashboard-port={PORT}") as cluster:
        cluster.add_node(cpus=2, gpus=1)
        yield cluster


@pytest.fixture(scope="module")
def submit(cluster, tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("platform", "jobs", "search_spaces"):
        shutil.copytree(CHECKOUT / name, copy / name)

    def submit(name, *arguments):
        options = [SERVER, f"--submission-id={name}", "--runtime-env=jobs/runtime_env.yaml"]
        return cluster.ray("job", "submit", *options, "--", "python", "-m", "msdf", "tune", *arguments, cwd=copy)

    return submit


def test_a_job_outlives_a_stop_and_a_removed_node(cluster, submit, quick, tmp_path):
    faults, out = Faults(tmp_path), cluster.home / "msdf/runs/job"
    job = [*quick, *faults.search("none", "wait-a", "wait-b"), "out=runs/job", "tracking.uri=sqlite:///all.db"]
    job += ["resources.gpus_per_worker=0", "resources.cpus_per_worker=2"]
    with submit("first", *job) as first:
        first.until(faults.waiting)
        with cluster.ray("job", "stop", SERVER, "first") as stop:
            assert stop.wait() == 0
        first.wait()
        assert "Run the same command again" in first.output
    assert summary_of(out)["status"] == "stopped"
    kept = finished_trials(out)

    faults.start_over(out)
    spot = cluster.add_node(cpus=2)
    with submit("second", *job) as second:
        second.until(lambda: len(faults.waiting()) == 2)
        assert spot.raylets() < set(faults.waiting().values())
        spot.kill()
        faults.go()
        assert second.wait() == 0
        log = second.output.partition("Tailing logs")[2]
    assert "Report" in log and "pid=" not in log and "Traceback" not in log
    trials = by_fault(assert_whole(out, 3, f"sqlite:///{cluster.home}/msdf/all.db"))
    assert list(cluster.home.glob("msdf/mlartifacts/*/artifacts/report.html"))
    assert finished_trials(out).items() >= kept.items()
    assert all(line["validation"] == trials["none"]["validation"] for line in trials.values())
    assert int((faults.marks / "threads").read_text()) > 1 or os.cpu_count() == 1
    assert not cluster.head.raylets() & {raylet for fault in trials for *_, raylet in faults.calls(fault)}


def test_a_job_whose_every_trial_fails_stops_early_and_fails(cluster, submit, quick, tmp_path):
    search = Faults(tmp_path).search(*(f"raise-{n}" for n in range(12)))
    with submit("hopeless", *quick, *search, "out=hopeless") as job:
        assert job.wait() != 0
        assert "No trial gave a model" in job.output and "a bug in the head" in job.output
    summary = summary_of(cluster.home / "msdf/hopeless")
    assert (summary["status"], summary["trials"]["failed"]) == ("failed", 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pretend GPU would be real")
def test_a_booked_gpu_that_torch_cannot_use_is_an_error_and_nothing_trains(cluster, quick, tmp_path):
    faults, hidden = Faults(tmp_path), {"MSDF_PRETEND_GPUS": "0"}
    with cluster.msdf("train", *quick, faults.head, f"out={tmp_path}/out", env=hidden) as driver:
        assert driver.wait() == 2
        assert "booked a GPU" in driver.output and "resources.gpus_per_worker=0" in driver.output
    assert not faults.calls("none")


def test_two_trials_share_a_gpu(cluster, quick, tmp_path):
    faults = Faults(tmp_path)
    job = [*quick, *faults.search("wait-a", "wait-b"), "resources.gpus_per_worker=0.5", f"out={tmp_path}/out"]
    with cluster.msdf("tune", *job) as driver:
        driver.until(lambda: len(faults.waiting()) == 2)
        assert len(set(faults.waiting().values()) - cluster.head.raylets()) == 1
        faults.go()
        assert driver.wait() == 0
    assert_whole(tmp_path / "out", 2)


def test_a_trial_that_its_neighbour_leaves_no_memory_runs_once_the_gpu_is_its_own(cluster, quick, tmp_path):
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("wait", "crowded"), "resources.gpus_per_worker=0.5", "recovery.retries=0"]
    with cluster.msdf("tune", *job, f"out={out}") as driver:
        driver.until(lambda: faults.waiting() and "At most 1 at once" in (out / "ray.log").read_text())
        faults.go()
        assert driver.wait() == 0
    trials = by_fault(assert_whole(out, 2))
    assert trials["crowded"]["validation"] == trials["wait"]["validation"]


def test_on_the_callers_connection_a_team_spans_nodes_and_an_impossible_one_is_an_error(cluster, quick, tmp_path):
    faults = Faults(tmp_path)
    job = [*quick, faults.head, "resources.gpus_per_worker=0", "resources.cpus_per_worker=2"]
    script = CALLER.format(address=cluster.address, job=job)
    with cluster.add_node(cpus=2), Command(sys.executable, "-c", script, env=cluster.env, cwd=tmp_path) as caller:
        assert caller.wait() == 0
        assert "A trial needs 3 workers with 2 CPUs" in caller.output
        assert "held: []" in caller.output
    assert_whole(tmp_path / "two", 1)
    assert len({raylet for *_, raylet in faults.calls("none")} - cluster.head.raylets()) == 2
