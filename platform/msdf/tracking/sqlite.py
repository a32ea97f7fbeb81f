"""An SQLite store and the artifacts beside it: making one, and following one that was moved or copied."""

import glob
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import filelock
from sqlalchemy import URL

from msdf.files import PARTIAL_PREFIX, replacing
from msdf.search.folder import StudyFolder
from msdf.tracking.store import OWN_STORE, import_mlflow

_ARTIFACTS = "mlartifacts"
# MLflow keeps absolute locations in these, and has no call that changes them.
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def artifacts_beside(store: Path) -> str:
    return store.with_name(_ARTIFACTS).as_uri()


def is_made(store: Path) -> bool:
    return store.is_file() and store.stat().st_size > 0


def create(store: Path) -> None:
    """By one process and under another name: a migration that is run twice, or cut short, ruins a store."""
    if is_made(store):
        return
    file = store.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_name(f".{file.name}.lock")):
        if is_made(store):
            return
        for ending in ("", "-journal"):
            for leftover in file.parent.glob(f"{PARTIAL_PREFIX}{'[0-9a-f]' * 8}-{glob.escape(file.name)}{ending}"):
                leftover.unlink()
        with replacing(file) as scratch:
            import_mlflow().MlflowClient(URL.create("sqlite", database=str(scratch)).render_as_string())
            with closing(sqlite3.connect(scratch)) as database, database:
                # That of the experiment Default is in the working directory.
                database.execute("update experiments set artifact_location = ?", [artifacts_beside(store)])


def follow(store: Path) -> None:
    """Point the store at the artifacts that came with it."""
    if not os.access(store, os.W_OK):
        return
    here = artifacts_beside(store)
    in_study = store.name == OWN_STORE and StudyFolder(store.parent).header_path.exists()
    with closing(sqlite3.connect(store, timeout=60)) as database, database:
        if not database.execute("select 1 from sqlite_master where name = 'logged_models'").fetchall():
            return  # not made by this MLflow, which has its own words for that
        elsewhere = "select distinct artifact_location from experiments where artifact_location like ?"
        for (old,) in database.execute(elsewhere, [f"file:///%{_ARTIFACTS}"]).fetchall():
            if old != here and (in_study or _came_along(database, old, store)):
                for table, column in _LOCATIONS:
                    database.execute(
                        f"update {table} set {column} = :here || substr({column}, length(:old) + 1) "
                        f"where instr({column} || '/', :old || '/') = 1",
                        {"old": old, "here": here},
                    )


def _came_along(database: sqlite3.Connection, old: str, store: Path) -> bool:
    """A shared store may have been moved without its artifacts."""
    runs = database.execute("select run_uuid from runs where instr(artifact_uri, ?) = 1", [f"{old}/"]).fetchall()
    return any((store.with_name(_ARTIFACTS) / run).is_dir() for (run,) in runs)


def holds_run(store: Path, run_id: str) -> bool:
    with closing(sqlite3.connect(store, timeout=60)) as database:
        return bool(database.execute("select 1 from runs where run_uuid = ?", [run_id]).fetchall())
