"""Progress while trials run: a line for each finished trial, under a live bar where there is a terminal."""

import html
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from msdf.search.controller import Controller
from msdf.search.view import Trial
from msdf.terminal.screen import Screen, pairs, printable

_REFRESH_S, _QUIET_S, _MOST_BARS = 0.5, 60.0, 8


class Progress:
    def __init__(
        self, screen: Screen, controller: Controller, groups: Callable[[], list[dict[str, Any]]], stop: threading.Event
    ) -> None:
        self.screen, self.controller, self.groups, self.stop = screen, controller, groups, stop
        self.told_of_stop = False
        self.searcher, self.metric = controller.searcher, controller.searcher.metric
        self.told = {trial.number for trial in self._finished()}
        self.done_before = len(self.told)
        # By resumed trial, the share that it had done before, which is known at its first step.
        self.head_starts = {trial.number: 0.0 for trial in controller.storage.trials if trial.state == "running"}
        self.devices: set[str] = set()
        self.first_work: float | None = None
        self.last_line = time.monotonic()
        self.live = Live(
            console=screen.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self.display: Any = None
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self._follow, name="progress", daemon=True)

    def __enter__(self) -> None:
        if self.screen.console.is_terminal:
            self.live.start()
        if self.screen.in_notebook:  # here, as a kernel sends a new display to the cell of the thread that makes it
            from IPython.display import display

            self.display = display({"text/plain": "Waiting for workers"}, raw=True, display_id=True)
        self.thread.start()

    def __exit__(self, *_: object) -> None:
        self.ended.set()
        self.thread.join()
        self.live.stop()

    def _finished(self) -> list[Trial]:
        return [trial for trial in self.searcher.relevant(self.controller.storage.trials) if trial.state != "running"]

    def _follow(self) -> None:
        while not self.ended.wait(_REFRESH_S):
            self._refresh()
        self._refresh()

    def _refresh(self) -> None:
        finished, groups = self._finished(), self.groups()
        running = {group["trial"]: group["share_done"] for group in groups if group["trial"] in self.controller.live}
        for number in running.keys() & self.head_starts.keys():
            self.head_starts[number] = self.head_starts[number] or running[number]
        if running and self.first_work is None:
            self.first_work = time.monotonic()
        for device in {group["device"] for group in groups} - {None, *self.devices}:
            self.devices.add(device)
            self._say(f"Training on {device}.")
        if running and self.stop.is_set() and not self.told_of_stop:
            self.told_of_stop = True
            self._say("Saving the running trials. Ctrl-C again stops without them.")
        standing = self._standing(finished, running)
        plain = not (self.live.is_started or self.display)
        for trial in finished:
            if trial.number not in self.told:
                self.told.add(trial.number)
                self._say(self._line(trial) + (f"  [{standing}]" if plain else ""))
        if self.display:
            bars = "".join(f"trial {n} <progress value='{share:.2f}'></progress><br>" for n, share in running.items())
            self.display.update({"text/plain": standing, "text/html": bars + html.escape(standing)}, raw=True)
        elif not plain:
            self.live.update(self._bars(standing, running), refresh=True)
        elif time.monotonic() - self.last_line > _QUIET_S:
            shares = ", ".join(f"trial {number} at {share:.0%}" for number, share in running.items())
            self._say(f"{shares or 'Waiting for workers'}  [{standing}]")

    def _say(self, line: str) -> None:
        self.last_line = time.monotonic()
        self.screen.line(line)

    def _line(self, trial: Trial) -> str:
        if trial.validation:
            result = f"{self.metric} {trial.validation[self.metric]:.4f}"
        else:
            result = (trial.error or f"at epoch {trial.curve[-1]['epoch']:.1f}").splitlines()[0][:200]
        what = pairs(trial.params, short=True) if trial.variant is None else trial.variant_run
        if trial.confirms is not None:
            what = f"repeats trial {trial.confirms} with seed {trial.seed}"
        if trial.continues is not None:
            what = f"extends trial {trial.continues}"
        return f"trial {trial.number:<3} {trial.state:<8} {result:<15} {trial.seconds:4.0f} s  {what}"

    def _standing(self, finished: list[Trial], running: dict[int, float]) -> str:
        wanted, under_way = self.controller.wanted, sum(running.values())
        total = "" if self.searcher.by_time else f"/{self.controller.total}"
        parts = [f"{len(finished)}{total} done"]
        if (best := self.searcher.best_of(finished)) and best.validation:
            parts.append(f"best {best.validation[self.metric]:.4f} (trial {best.number})")
        done = len(finished) - self.done_before + under_way - sum(self.head_starts.values())
        if self.first_work is not None and done > 0.05 and wanted:
            left = (time.monotonic() - self.first_work) / done * max(wanted - under_way, 0)
            if self.searcher.kind == "tune" and (minutes := self.controller.job.search.minutes):
                left = min(left, max(60 * minutes - self.controller.seconds, 0))
            parts.append(f"about {timedelta(seconds=round(left))} left")
        return ", ".join(parts)

    def _bars(self, standing: str, running: dict[int, float]) -> RenderableType:
        bars = Table.grid(padding=(0, 1))
        for number, share in sorted(running.items())[:_MOST_BARS]:
            bars.add_row(f"trial {number}", ProgressBar(1, share, width=30), f"{share:.0%}")
        return Group(bars if running else "Waiting for workers", printable(standing))
