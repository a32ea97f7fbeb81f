"""Runs a planned study to its end, or until it is told to stop. The same call on the same folder goes on with it."""

import errno
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import OperationalError

from msdf.analysis.floor import tfidf_floor
from msdf.cluster.execution import check_resources, starting
from msdf.config.request import portable
from msdf.config.schema import nest
from msdf.config.secrets import public
from msdf.config.validation import make_job
from msdf.data.loading import save_table
from msdf.errors import StudyFailed, UserError, first_line
from msdf.files import write_json
from msdf.running.results import predict_test, save_winner, summarise
from msdf.running.surroundings import listen, noise_to, stop_requests
from msdf.study.conductor import Conductor
from msdf.study.folder import StudyFolder
from msdf.study.plan import Plan
from msdf.study.record import Record
from msdf.study.snapshot import save_rows, snapshot
from msdf.terminal.progress import Progress
from msdf.terminal.screen import Screen
from msdf.tracking.mirror import Mirror


def run_study(plan: Plan, screen: Screen) -> dict[str, Any]:
    """Returns what it wrote to summary.json."""
    check_resources(plan)
    for view in plan.materials.encoders.values():
        view.weights  # noqa: B018 - fetched now, so that a fault in them is told before Ray starts
    folder = StudyFolder(plan.out)
    try:
        with folder.locked():
            run = _Run(plan, folder, screen)
            with noise_to(folder.log), stop_requests() as stop:
                summary = run.complete(stop)
    except (OSError, OperationalError, StorageInternalError) as error:
        cause = error.__cause__ or error
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(cause)
        raise UserError(
            f"Cannot write the study in '{folder.out}': {'the disk is full' if full else first_line(cause)}. "
            "What it has recorded is kept, and the same command goes on from there."
        ) from error
    screen.outcome(summary)
    if summary["status"] == "failed":
        causes = [line["error"] for line in summary["history"] if line["error"]]
        raise StudyFailed(f"No trial gave a model. The first failed with:\n{causes[0]}")
    return summary


class _Run:
    def __init__(self, plan: Plan, folder: StudyFolder, screen: Screen) -> None:
        self.plan, self.folder, self.screen = plan, folder, screen
        proposer, corpus = plan.proposer, plan.materials.corpus
        tables = {f"data.{split}": str(folder.out / "data" / split) for split in plan.request.tables}
        job = make_job(portable(public(plan.job.settings())) | tables)
        folder.begin(
            plan.identity,
            kind=proposer.kind,
            status="running",
            winner=None,
            job=nest(job.settings()),
            labels=corpus.labels,
            data=asdict(corpus.report),
            variants=[vars(variant) for variant in proposer.variants],
            runs={key: variant.name for key, variant in proposer.runs.items()},
            swept=proposer.swept,
        )
        for split, table in plan.request.tables.items():
            if not (path := folder.out / "data" / split).exists():
                save_table(table, path)  # so that a trial's job file can name its data
        if not folder.rows.exists():
            save_rows(folder, corpus)
        self.record = Record(folder.record, job.search.metric)
        self.conductor = Conductor(job, proposer, self.record, folder)
        self.mirror = Mirror(plan, folder, self.record)

    def complete(self, stop: threading.Event) -> dict[str, Any]:
        with ThreadPoolExecutor(1) as background:
            try:
                floor = self._run_trials(stop, background)
            except BaseException:
                self.mirror.finish({"status": "stopped"}, [], patient=False)
                raise
            if not stop.is_set():
                floor.result()
        return self._conclude()

    def _run_trials(self, stop: threading.Event, background: ThreadPoolExecutor) -> Future[None]:
        with ExitStack() as stack:
            execution = None
            if self.conductor.wanted:
                if done := sum(trial.state != "running" for trial in self.plan.proposer.relevant(self.record.trials)):
                    self.screen.say(f"Going on from {done} finished trials.")
                self._write_summary("running")
                execution = stack.enter_context(starting(self.plan, self.conductor, stop))
                listen(stop)
                self.screen.say(f"Each trial gets {execution.fleet.slot}. Ray's log is {self.folder.log}.")
            self.mirror.start()
            floor = background.submit(self._find_floor)
            if execution:
                with Progress(self.screen, self.conductor, lambda: execution.fleet.status):
                    execution.run()
        return floor

    def _find_floor(self) -> None:
        if not self.folder.floor.exists():
            write_json(self.folder.floor, tfidf_floor(self.plan.materials.corpus))

    def _write_summary(self, status: str) -> None:
        write_json(self.folder.summary, summarise(snapshot(self.folder, self.record.trials, status), None))

    def _conclude(self) -> dict[str, Any]:
        plan, folder, trials = self.plan, self.folder, self.record.trials
        winner, test, files = plan.proposer.winner(trials), None, []
        status = "stopped" if self.conductor.wanted else "finished" if winner else "failed"
        if winner and status == "finished":
            save_winner(plan, folder, winner)
            test = predict_test(plan, folder, winner)
        folder.update_header(status=status, winner=winner and winner.number)
        view = snapshot(folder, trials)
        summary = summarise(view, test)
        write_json(folder.summary, summary | {"mlflow": self.mirror.identifiers()})
        if status != "stopped":
            from msdf.analysis.report import write_report

            files = write_report(view, summary.get("variants"))
        self.mirror.finish(summary, files, patient=status != "stopped")
        summary["mlflow"] = self.mirror.identifiers()
        write_json(folder.summary, summary)
        return summary
