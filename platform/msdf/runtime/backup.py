"""Keeps a copy of the study's folder in `recovery.storage`, and brings it back when the folder is gone."""

import logging
import shutil
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from pyarrow import ArrowException, fs

from msdf.config.secrets import public_uri, redact
from msdf.environment import lasting_directory
from msdf.errors import UserError, first_line
from msdf.files import PARTIAL_PREFIX, replacing
from msdf.models import saved
from msdf.search.folder import StudyFolder, read_header, trial_of
from msdf.search.storage import read_trials

log = logging.getLogger(__name__)

_INTERVAL_S, _CHUNK = 2.0, 1 << 23
_HURRY_S = 10.0  # how long a stop waits for the last copy
_CUT_SHORT = "the last copy was cut short"
_MODEL = [f"model/{name}" for name in saved.FILES]
# The mirror rebuilds MLflow's files from the record.
_NOT_COPIED = (".", "ray.log", "mlflow.db", "mlflow_runs.json", "mlartifacts", "study.db")

Stamp = tuple[int, int]


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _finished(record: Path) -> set[tuple[int, float]]:
    return {(trial.number, trial.started) for trial in read_trials(record) if trial.state != "running"}


class Backup:
    def __init__(self, storage: str, folder: StudyFolder) -> None:
        self.storage, self.folder = storage, folder
        self.error: str | None = None  # why the copy is behind
        out = folder.out.resolve()
        try:
            place = storage if "://" in storage else str((lasting_directory() / Path(storage).expanduser()).resolve())
            self.files, root = fs.FileSystem.from_uri(place)
            self.root = f"{root.rstrip('/')}/{out.name}"
            selector = fs.FileSelector(self.root, allow_not_found=True, recursive=True)
            names = (each.path[len(self.root) + 1 :] for each in self.files.get_file_info(selector) if each.is_file)
            self._stored: dict[str, Stamp | None] = {name: None for name in names if PARTIAL_PREFIX not in name}
        except (OSError, ArrowException, ImportError) as error:
            raise self._refusal(self._cause(error)) from None
        if self.files.type_name == "local" and Path(self.root).resolve().is_relative_to(out):
            raise self._refusal("the backup would be inside the study's own folder")
        if self._stored and folder.header_path.name not in self._stored:
            raise self._refusal(f"its folder '{out.name}' holds other files and no study")
        self._ending, self._given_up = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_up, name="msdf-backup", daemon=True)

    def _cause(self, error: Exception) -> str:
        return redact(first_line(error), self.storage)

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"recovery.storage: cannot use '{public_uri(self.storage)}': {cause.rstrip('.')}.")

    def restore(self) -> bool:
        """Whether the folder was gone and has been brought back. The header comes last, as the sign of a whole one."""
        if not self._stored:
            return False
        header = self.folder.header_path
        with self.files.open_input_stream(f"{self.root}/{header.name}") as stored:
            theirs = read_header(stored, f"{redact(self.storage)}/{self.folder.out.name}")
        if header.exists() and theirs["id"] != self.folder.header()["id"]:
            raise self._refusal(f"it holds another study named '{self.folder.out.name}'")
        if header.exists():
            self._refuse_if_ahead()
            return False
        with self.folder.restoring():
            # The model may be half of one and half of the next. Its checksums then have it made again.
            for name in sorted(self._stored, key=lambda name: name == header.name):
                self._download(name, self.folder.out / name)
                self._stored[name] = _stamp(self.folder.out / name)
        return True

    def _refuse_if_ahead(self) -> None:
        """The study may have gone on elsewhere, and copying this folder over that work would lose it."""
        record = self.folder.record
        if record.name not in self._stored:
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._download(record.name, theirs := Path(scratch, record.name))
            if missing := _finished(theirs) - _finished(record):
                raise self._refusal(
                    f"it holds {len(missing)} finished trials that '{self.folder.out}' lacks. "
                    "Move that folder away, and the same command goes on from the backup"
                )

    def _download(self, name: str, target: Path) -> None:
        stored = self.files.open_input_stream(f"{self.root}/{name}", compression=None)
        with stored, replacing(target) as scratch, scratch.open("wb") as local:
            shutil.copyfileobj(stored, local, _CHUNK)

    def start(self) -> None:
        """The first write is made here, so that storage that cannot be written is told before any training."""
        try:
            self._send(self.folder.header_path.name)
        except (OSError, ArrowException) as error:
            raise self._refusal(self._cause(error)) from None
        self._thread.start()

    def finish(self, hurry: threading.Event) -> None:
        self._ending.set()
        while self._thread.is_alive() and not hurry.is_set():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._thread.join(_HURRY_S)
        if self._thread.is_alive():
            self.error, self._given_up = _CUT_SHORT, True

    def _refuse_if_given_up(self) -> None:
        """The next run may have begun, and this one's files would replace or delete its."""
        if self._given_up:
            raise InterruptedError(_CUT_SHORT)

    def _keep_up(self) -> None:
        while not self._given_up:
            last, started = self._ending.is_set(), time.monotonic()
            try:
                self.copy()
                self.error = None
            except (OSError, ArrowException, sqlite3.Error) as error:
                self.error = self._cause(error)
                log.warning("The backup is behind: %s", self.error)
            if last:
                return
            self._ending.wait(max(_INTERVAL_S, time.monotonic() - started))

    def _local_names(self) -> set[str]:
        names = (path.relative_to(self.folder.out).as_posix() for path in self.folder.out.rglob("*") if path.is_file())
        return {name for name in names if not name.startswith(_NOT_COPIED) and PARTIAL_PREFIX not in name}

    def copy(self) -> None:
        """Cut short at any point, this leaves a stored record whose weights and predictions are all there.

        A file that goes while it is being copied fails the pass, and the next one takes its successor.
        """
        record, names = self.folder.record, self._local_names()
        self._refuse_if_given_up()
        stamp, frozen = _stamp(record), record.with_name(f"{PARTIAL_PREFIX}{record.name}")
        try:
            if changed := self._stored.get(record.name) != stamp:
                with closing(sqlite3.connect(record, timeout=60)) as live, closing(sqlite3.connect(frozen)) as still:
                    live.backup(still)
            names |= self._local_names()  # what the frozen record needs was there before it, or is now
            checkpoints = {name for name in names if name.startswith("checkpoints/")}
            for name in sorted(names - checkpoints):
                self._send(name)
            if changed:
                self._upload(frozen, record.name)
                self._stored[record.name] = stamp
        finally:
            frozen.unlink(missing_ok=True)
        for name in sorted(checkpoints, reverse=True):
            with suppress(FileNotFoundError):  # its trial has moved on
                self._send(name)
        for name in self._stored.keys() - names:
            if name in _MODEL or trial_of(name) is not None:  # nothing else is ever deleted there
                self._refuse_if_given_up()
                with suppress(FileNotFoundError):
                    self.files.delete_file(f"{self.root}/{name}")
                del self._stored[name]

    def _send(self, name: str) -> None:
        if self._stored.get(name) != (stamp := _stamp(self.folder.out / name)):
            self._upload(self.folder.out / name, name)
            self._stored[name] = stamp

    def _upload(self, source: Path, name: str) -> None:
        # One scratch name for all, so that a killed copy leaves one stray file at most.
        target, scratch = f"{self.root}/{name}", f"{self.root}/{PARTIAL_PREFIX}upload"
        self._refuse_if_given_up()
        self.files.create_dir(target.rpartition("/")[0])
        with source.open("rb") as local, self.files.open_output_stream(scratch) as stored:
            while not self._given_up and (chunk := local.read(_CHUNK)):
                stored.write(chunk)
        self._refuse_if_given_up()
        self.files.move(scratch, target)
