import re
import threading
from types import SimpleNamespace

import pytest

from msdf.terminal.progress import Progress
from msdf.terminal.screen import Screen
from tests.support.plans import plan_of, play


@pytest.fixture
def watched(quick, capsys, monkeypatch):
    """What is printed once two trials have ended and a third, of four, is half done."""

    def output(terminal):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
        monkeypatch.setenv("TERM", "xterm")
        plan, screen = plan_of("tune", *quick, "search.trials=2"), Screen()
        record = SimpleNamespace(trials=[])
        controller = SimpleNamespace(searcher=plan.searcher, job=plan.job, storage=record, live={2}, wanted=2, total=4)
        groups = [{"trial": 2, "share_done": 0.5, "device": "cpu"}]
        progress = Progress(screen, controller, lambda: groups, threading.Event())
        record.trials = play(plan, lambda trial: [0.75, "Diverged: [/red]\ntraceback"][trial.number]).trials
        with progress:
            pass
        return capsys.readouterr().out

    return output


def test_a_pipe_gets_one_plain_line_for_each_trial(watched):
    device, complete, failed = watched(False).splitlines()
    assert device == "Training on cpu."
    assert re.fullmatch(r"trial 0 +complete macro_f1 0.7500 .* lr=0.0005 .*", complete)
    assert re.fullmatch(
        r"trial 1 +failed +Diverged: \[/red].*\[2/4 done, best 0.7500 \(trial 0\), about .* left]", failed
    )


def test_a_terminal_gets_a_bar_and_its_cursor_back(watched):
    text = watched(True)
    assert re.search(r"trial 2 .*━.* 50%", text) and "2/4 done, best 0.7500" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_the_time_left_goes_by_what_a_resumed_trial_has_done_since(monkeypatch):
    now, group = [0.0], {"trial": 0, "share_done": 0.0, "device": "cpu"}
    monkeypatch.setattr("msdf.terminal.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    record = SimpleNamespace(trials=[SimpleNamespace(number=0, state="running")])
    searcher = SimpleNamespace(metric="", by_time=False, kind="train", relevant=list, best_of=lambda trials: None)
    controller = SimpleNamespace(searcher=searcher, storage=record, live={0}, wanted=1, total=1)
    lines = []
    screen = SimpleNamespace(console=Screen().console, line=lines.append)
    progress = Progress(screen, controller, lambda: [group], threading.Event())
    for now[0], group["share_done"] in [(0, 0.0), (1, 0.5), (100, 0.6)]:
        progress._refresh()
    assert lines[-1] == "trial 0 at 60%  [0/1 done, about 0:06:40 left]"
