"""Once a stopped call has returned, its folder may be deleted, moved or run again. Its threads must leave it alone."""

import shutil
import threading
import time
from contextlib import contextmanager, nullcontext

import pytest

import msdf
from msdf.runtime import backup, runner
from msdf.tracking import mirror
from tests.support.in_process import at, interrupt
from tests.support.whole import runs_of, summary_of

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def stop(quick, tmp_path, monkeypatch):
    """Runs a search in `out`, and stops it before its first trial ends. Gives the threads that it leaves running."""
    monkeypatch.setattr(mirror, "_HURRY_S", 0.1)
    monkeypatch.setattr(backup, "_HURRY_S", 0.1)

    def stop(*settings, once):
        def when_ready():
            assert once.wait(120)
            interrupt()

        before = set(threading.enumerate())
        with at(0, "point", when_ready), pytest.raises(KeyboardInterrupt):
            msdf.tune(*quick, "model.arch=cls", *settings, out=tmp_path / "out", quiet=True)
        return [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("msdf-")]

    return stop


@pytest.fixture
def outlasting(stop, monkeypatch):
    """Stops a search with a function held at its start. That goes on after the block, until its thread ends."""

    @contextmanager
    def outlasting(owner, name, *settings):
        function, reached, go_on = getattr(owner, name), threading.Event(), threading.Event()

        def held(*arguments, **keywords):
            reached.set()
            go_on.wait(120)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, held)
        threads = stop(*settings, once=reached)
        assert threads
        yield threads
        go_on.set()
        for thread in threads:
            thread.join()

    return outlasting


def test_a_stop_waits_for_the_studys_own_store_to_be_made(stop, tmp_path, monkeypatch):
    connect, reached = mirror.connect, threading.Event()

    def slowly(*arguments):
        reached.set()
        time.sleep(1)
        return connect(*arguments)

    monkeypatch.setattr(mirror, "connect", slowly)
    assert "msdf-mirror" not in [thread.name for thread in stop(once=reached)]
    assert summary_of(tmp_path / "out")["mlflow"]["error"] is None
    parent, children = runs_of(tmp_path / "out")
    assert [run.info.status for run in (parent, *children)] == ["KILLED", "KILLED"]


def test_a_second_signal_does_not_wait_for_it(outlasting, monkeypatch):
    stopping = threading.Event()
    monkeypatch.setattr(runner, "stop_requests", lambda: nullcontext(stopping))
    monkeypatch.setattr(mirror, "_CONNECTING_S", 600)  # longer than the hold, so that a wait would see the thread end
    with at(0, "started", stopping.set), outlasting(mirror, "connect") as threads:
        assert "msdf-mirror" in [thread.name for thread in threads]


def test_a_late_baseline_is_not_saved(outlasting, tmp_path):
    with outlasting(runner, "predict_baseline"):
        shutil.rmtree(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_late_answer_from_another_store_is_not_saved(outlasting, tmp_path):
    with outlasting(mirror._Writer, "mark", f"tracking.uri=sqlite:///{tmp_path}/shared.db"):
        shutil.rmtree(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_backup_that_was_cut_short_changes_nothing_more(outlasting, tmp_path):
    def stored():
        return {path: path.read_bytes() for path in (tmp_path / "shared").rglob("*") if path.is_file()}

    with outlasting(backup.Backup, "_local_names", f"recovery.storage={tmp_path}/shared"):
        before = stored()
    assert stored() == before
