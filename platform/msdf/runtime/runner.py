"""Runs a planned study to its end, or until it is told to stop. The same call on the same folder goes on with it."""

import errno
import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any, TypeVar

from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import OperationalError

from msdf.config.request import Origin, portable
from msdf.config.schema import make_job, nest
from msdf.config.secrets import public, redact, remove_leaks
from msdf.data.formats import save_table
from msdf.errors import RayDied, StudyFailed, UserError, first_line
from msdf.files import write_json
from msdf.models.saved import CARD
from msdf.runtime.backup import Backup
from msdf.runtime.process import listen, noise_to, stop_requests
from msdf.runtime.results import predict_test, summarise
from msdf.runtime.session import is_embedded
from msdf.runtime.tuning import TuneOptions, check, starting
from msdf.runtime.winner import save_winner
from msdf.search.controller import Controller
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.snapshot import save_rows, snapshot
from msdf.search.storage import Storage
from msdf.tasks.baseline import predict_baseline
from msdf.terminal.progress import Progress
from msdf.terminal.screen import Screen
from msdf.tracking.mirror import Mirror
from msdf.tracking.store import check_artifact_store

T = TypeVar("T")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES, errno.EPERM)


def run_study(plan: Plan, options: TuneOptions, screen: Screen, started: float) -> dict[str, Any]:
    """Returns what it wrote to summary.json. `started` is the `time.monotonic()` from which its minutes count."""
    check(plan, options)
    check_artifact_store(plan.job.tracking)
    for view in plan.tokenized.encoders.values():
        view.weights  # noqa: B018 - fetched now, so that a fault in them is told before Ray starts
    folder = StudyFolder(plan.out)
    try:
        with folder.locked(), stop_requests() as stop:
            run = _Run(plan, options, folder, screen, started)
            with noise_to(folder.log, run.scrub):
                summary = run.complete(stop)
    except (KeyboardInterrupt, SystemExit):  # a second Ctrl-C, or SIGTERM in the moment that Ray has it
        screen.outcome({"status": "stopped", "out": str(folder.out), "best": None, "mlflow": {}})
        raise KeyboardInterrupt from None
    except (OSError, OperationalError, StorageInternalError) as error:
        if isinstance(error, OSError) and error.errno not in _DISK_FAULTS:
            raise
        cause = error.__cause__ or error
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(cause)
        raise UserError(
            f"Cannot write the study in '{folder.out}': {'the disk is full' if full else first_line(cause)}. "
            "What it has recorded is kept, and the same command goes on from there."
        ) from error
    screen.outcome(summary)
    if summary["status"] == "failed":
        causes = [line["error"] for line in summary["history"] if line["error"]]
        why = f"The first failed with:\n{causes[0]}" if causes else "The scheduler stopped each before its end."
        raise StudyFailed(f"No trial gave a model. {why}")
    return summary


class _Run:
    def __init__(self, plan: Plan, options: TuneOptions, folder: StudyFolder, screen: Screen, started: float) -> None:
        self.backup = Backup(plan.job.recovery.storage, folder) if plan.job.recovery.storage else None
        if self.backup and self.backup.restore():
            screen.say(f"Brought {folder.out} back from its backup.")
            plan = plan.continuing(Origin.of(folder.header()))
        self.plan, self.options, self.folder, self.screen = plan, options, folder, screen
        searcher, corpus = plan.searcher, plan.tokenized.corpus
        tables = {f"data.{split}": str(folder.out / "data" / split) for split in plan.request.tables}
        job = make_job(portable(public(plan.job.settings())) | tables)
        remove_leaks(folder.header_path, folder.summary, folder.log, folder.model / CARD)
        folder.begin(
            plan.identity,
            kind=searcher.kind,
            status="running",
            winner=None,
            job=nest(job.settings()),
            labels=corpus.labels,
            task=corpus.task.saved(),
            data=asdict(corpus.report),
            variants=[vars(variant) for variant in searcher.variants],
            runs={key: variant.name for key, variant in searcher.runs.items()},
            swept=searcher.swept,
            defaults=plan.request.origin.defaults,
            commits=plan.request.origin.commits | plan.commits,
            recipes=plan.request.origin.recipes,
            spent_seeds=searcher.spent_seeds,
            earlier=searcher.earlier,
        )
        for split, table in plan.request.tables.items():
            if not (path := folder.out / "data" / split).exists():
                save_table(table, path)  # so that a trial's job file can name its data
        if not folder.rows.exists():
            save_rows(folder, corpus)
        self.storage = Storage(folder.record, job.metric)
        trains_here = is_embedded(plan.job.resources.address)
        self.controller = Controller(job, searcher, self.storage, folder, self.scrub, started, trains_here)
        self.mirror = Mirror(plan, folder, self.storage)

    def scrub(self, text: str) -> str:
        return redact(text, self.mirror.uri, self.plan.job.recovery.storage, self.plan.job.resources.address)

    def complete(self, stop: threading.Event) -> dict[str, Any]:
        try:
            if self.backup:
                self.backup.start()
            with ExitStack() as cluster:
                baseline = self._run_trials(stop, cluster)
                with _without_garbage_collection():
                    ending = _in_background(lambda: self._conclude(baseline, stop))
                    cluster.close()
            return ending.result()
        except BaseException:
            was_stopping = stop.is_set()  # then this may be a second signal
            stop.set()
            self.mirror.finish({"status": "stopped"}, [], stop, at_once=was_stopping)
            with suppress(OSError):  # the disk may be the cause
                self.folder.update_header(status="stopped")
                self._write_summary("stopped")
            if self.backup:
                self.backup.finish(stop)
            raise

    def _run_trials(self, stop: threading.Event, cluster: ExitStack) -> Future[None]:
        """Returns the baseline's scoring, which goes on beside the trials."""
        controller, tuning = self.controller, None
        if controller.wanted:
            if done := controller.total - controller.wanted:
                self.screen.say(f"Going on from {done} finished trials.")
            self._write_summary("running")
            tuning = cluster.enter_context(starting(self.plan, controller, self.options, stop))
            listen(stop)
            self.screen.say(f"Each trial gets {tuning.size}. Ray's log is {self.folder.log}.")
        self.mirror.start()
        baseline = _in_background(self._score_baseline)
        if tuning:
            with Progress(self.screen, controller, lambda: tuning.groups if tuning else [], stop):
                for restarts in itertools.count():
                    try:
                        tuning.run()
                        break
                    except RayDied as error:
                        if restarts == self.plan.job.recovery.retries:
                            raise RayDied(f"{error}. Nothing is lost: the same command goes on from here.") from None
                        self.screen.say(f"{error}. Starting Ray again.")
                    controller.recall()
                    with _without_garbage_collection():
                        cluster.close()
                    tuning = cluster.enter_context(starting(self.plan, controller, self.options, stop))
                    listen(stop)
        return baseline

    def _score_baseline(self) -> None:
        if not self.folder.baseline.exists():
            corpus = self.plan.tokenized.corpus
            scores = corpus.score(predictions := predict_baseline(corpus))
            with self.folder.still_held() as is_held:
                if is_held:
                    self.folder.save_predictions("floor", predictions)
                    write_json(self.folder.baseline, scores)

    def _write_summary(self, status: str) -> None:
        summary = summarise(snapshot(self.folder, self.storage.trials, status), None)
        write_json(self.folder.summary, summary | {"mlflow": self.mirror.identifiers()})

    def _conclude(self, baseline: Future[None], stop: threading.Event) -> dict[str, Any]:
        plan, folder, trials = self.plan, self.folder, self.storage.trials
        winner, test, files = plan.searcher.winner(trials), None, []
        status = "stopped" if self.controller.wanted else "finished" if winner else "failed"
        if winner and status == "finished":
            card = save_winner(plan, folder, winner, trials, self.controller.close(), self.screen.say, stop)
            folder.update_header(model={"trial": card.trial, "average": card.average, "refit": card.refit})
            folder.discard("weights", range(len(trials)))  # the model is the one copy from here on
            test = predict_test(plan, folder, winner, stop)
        if status != "stopped":
            baseline.result()
        else:
            folder.update_header(seconds=self.controller.seconds)  # the saved trials' time counts in the budget
        folder.update_header(status=status, winner=winner and winner.number)
        view = snapshot(folder, trials)
        summary = summarise(view, test)
        write_json(folder.summary, summary | {"mlflow": self.mirror.identifiers()})
        if status != "stopped":
            from msdf.analysis.report import write_report

            files = write_report(view, summary.get("variants"))
        self.mirror.finish(summary, files, stop)
        summary = summary | {"mlflow": self.mirror.identifiers()}
        write_json(folder.summary, summary)
        if self.backup:
            self.backup.finish(stop)
            if error := self.backup.error:
                self.screen.say(f"The backup is behind ({error}). The same command again brings it up to date.")
        return summary


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A thread that frees one of Ray's handles while Ray shuts down ends the process."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _in_background(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread, which a stop need not wait for."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="msdf-background", daemon=True).start()
    return future
