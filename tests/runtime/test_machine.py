"""A study on a machine that misbehaves, and inside a program that has other work."""

import os
import signal
import sys
import time

from tests.support.faults import Faults, by_fault
from tests.support.processes import Command, msdf_command, until
from tests.support.whole import assert_whole, finished_trials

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


def test_a_freeze_fails_no_trial_a_killed_raylet_is_told_and_a_thread_takes_no_output(quick, tmp_path):
    faults, out = Faults(tmp_path), tmp_path / "out"
    job = [*quick, *faults.search("none", "wait"), "recovery.stall_minutes=0.25", f"out={out}"]
    job += ["resources.concurrent_trials=1", "resources.cpus_per_worker=1"]
    with msdf_command("tune", *job) as driver:
        driver.until(faults.waiting)
        for process in (family := driver.family()):
            process.suspend()
        time.sleep(16)
        for process in family:
            process.resume()
        time.sleep(2)
        assert list(finished_trials(out)) == [0]

        os.kill(*driver.raylets(), signal.SIGKILL)
        assert driver.wait() == 2
        assert "raylet was killed" in driver.output and "Traceback" not in driver.output
        until(lambda: not driver.family(), "Ray to end")

    faults.go()
    with Command(sys.executable, "-c", THREADED.format(job=job)) as program:
        assert program.wait() == 0
        *ticks, last = program.output.splitlines()
    assert ticks == ["tick"] * int(last.removeprefix("counted "))
    assert "tick" not in (out / "ray.log").read_text()
    trials = by_fault(assert_whole(out, 2))
    assert trials["wait"]["validation"] == trials["none"]["validation"]
