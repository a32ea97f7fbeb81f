"""Copies the record to MLflow in the background. An outage delays the copy and nothing else."""

import logging
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msdf.config.secrets import public_uri, redact
from msdf.errors import first_line
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.storage import Storage
from msdf.tracking.ownership import Owner
from msdf.tracking.store import registry_uri, tracking_uri

if TYPE_CHECKING:
    from msdf.tracking.writer import Writer

log = logging.getLogger(__name__)

_INTERVAL_S, _RETRY_S = 2.0, 5.0
_LAST_TRIES = 3
# How long the end of a study waits for MLflow to take one more write.
_PATIENCE_S, _CONNECTING_S, _HURRY_S = 600.0, 60.0, 5.0


class Mirror:
    def __init__(self, plan: Plan, folder: StudyFolder, record: Storage) -> None:
        self.plan, self.record, self.owner = plan, record, Owner.of(folder, plan.job.recovery.storage)
        self.uri = tracking_uri(plan.job.tracking.uri, folder.out)
        self.registry = registry_uri() if plan.job.tracking.register_as else None
        self._known: dict[str, Any] = {"experiment_id": None, "parent_run_id": None, "error": "not reached yet"}
        self._writer: Writer | None = None
        self._ending: tuple[dict[str, Any], list[Path]] | None = None
        self._wake = threading.Event()
        self._given_up = False  # then the thread must write no more: the next run may have begun
        self._progressed = time.monotonic()
        self._thread = threading.Thread(target=self._keep_up, name="msdf-mirror", daemon=True)

    def start(self) -> None:
        import msdf.tracking.writer  # noqa: F401 - here, as two threads that import at once can see half a module

        self._thread.start()

    def identifiers(self) -> dict[str, Any]:
        """The `mlflow` part of summary.json. Its `error` says why the copy is behind, if it is."""
        registry = {"registry_uri": public_uri(self.registry)} if self.registry else {}
        return {"tracking_uri": public_uri(self.uri), **registry, **self._known}

    def finish(self, summary: dict[str, Any], files: list[Path], hurry: threading.Event) -> None:
        self._ending, self._progressed = (summary, files), time.monotonic()
        self._wake.set()
        while self._thread.is_alive():
            limit = _HURRY_S if hurry.is_set() else _PATIENCE_S if self._writer else _CONNECTING_S
            if time.monotonic() - self._progressed > limit:
                self._known["error"], self._given_up = self._known["error"] or "it stopped answering", True
                return
            self._thread.join(0.1)

    def _keep_up(self) -> None:
        last_tries = _LAST_TRIES
        while last_tries and not self._given_up:
            ending = self._ending
            try:
                self._copy(ending)
                self._known["error"] = None
                if ending:
                    return
            except Exception as error:
                # The next connection looks afresh at what arrived.
                self._writer, self._known["error"] = None, redact(first_line(error), self.uri)[:300]
                log.warning("MLflow is behind: %s", self._known["error"])
                last_tries -= bool(ending)
            self._wake.wait(_INTERVAL_S if self._writer else _RETRY_S)

    def _copy(self, ending: tuple[dict[str, Any], list[Path]] | None) -> None:
        from msdf.tracking.connection import connect
        from msdf.tracking.writer import Writer

        if (writer := self._writer) is None:
            client = connect(self.uri, self.registry)
            if self._given_up:
                return
            writer = self._writer = Writer(client, self.plan, self.owner, self.record.trials)
        self._known |= {"experiment_id": writer.experiment_id, "parent_run_id": writer.parent_id}
        for trial in self.record.trials:
            if self._given_up:
                return
            writer.mirror(trial, interrupted=ending is not None)
            self._progressed = time.monotonic()
        if ending:
            self._known |= writer.conclude(*ending)
