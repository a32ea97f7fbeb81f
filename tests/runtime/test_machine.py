"""A study on a machine that misbehaves, and inside a program that has other work."""

import sys
import time
from contextlib import suppress

import psutil
import pytest

from msdf.errors import UserError
from msdf.runtime.session import connected
from tests.support.faults import Faults, by_fault
from tests.support.processes import Command, free_port, until
from tests.support.whole import assert_whole, finished_trials

HELPERS = ("Trainable", "TrainController", "SynchronizationActor", "WorkerPool", "raylet")
THREADED = """
import sys, threading, time, msdf
study = threading.Thread(target=lambda: msdf.tune(*{job}, quiet=True))
study.start()
ticks = 0
while study.is_alive():
    print("tick", file=[sys.stdout, sys.stderr][ticks % 2], flush=True)
    ticks += 1
    time.sleep(0.05)
print("counted", ticks)
"""


def named(command, part):
    found = []
    for process in command.family():
        with suppress(psutil.Error, IndexError):
            found += [process] if part in process.cmdline()[0] else []
    return found


@pytest.mark.slow
def test_a_study_outlives_a_freeze_and_the_death_of_each_helper_and_takes_no_other_threads_output(quick, tmp_path):
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("none", *(f"wait-{name}" for name in HELPERS)), f"out={out}"]
    job += ["recovery.stall_minutes=0.5", "resources.concurrent_trials=1", "resources.cpus_per_worker=1"]
    with Command(sys.executable, "-c", THREADED.format(job=job)) as program:
        program.until(faults.waiting)
        for process in (family := program.family()):
            process.suspend()
        time.sleep(31)
        for process in family:
            process.resume()
        time.sleep(2)
        assert list(finished_trials(out)) == [0]

        for count, name in enumerate(HELPERS, 1):
            program.until(lambda count=count: len(faults.waiting()) == count)
            victims = named(program, name)
            assert victims, f"no {name} runs"
            for process in victims:
                process.kill()
            faults.go(*faults.waiting())
        assert program.wait() == 0
        until(lambda: not program.family(), "Ray to end")
        *ticks, last = program.output.splitlines()
    assert ticks == ["tick"] * int(last.removeprefix("counted "))
    assert "tick" not in (out / "ray.log").read_text()
    trials = by_fault(assert_whole(out, 1 + len(HELPERS)))
    assert all(line["validation"] == trials["none"]["validation"] for line in trials.values())


def test_an_address_where_nothing_listens_is_an_error():
    with pytest.raises(UserError, match="Cannot join the Ray cluster"), connected(f"127.0.0.1:{free_port()}"):
        pass
