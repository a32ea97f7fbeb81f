"""Finds, checks and opens a study's MLflow store. An SQLite store keeps its artifacts beside it, and may be moved.

MLflow takes seconds to import, so the functions that need it call `import_mlflow`.
"""

import glob
import logging
import os
import sqlite3
import threading
from contextlib import closing, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from msdf.config.schema import TrackingConfig
from msdf.config.secrets import public_uri
from msdf.environment import lasting_directory, silence_telemetry, variables
from msdf.errors import UserError, within
from msdf.files import PARTIAL_PREFIX, replacing
from msdf.search.folder import StudyFolder

OWN_STORE = "mlflow.db"

_SERVER_S, _FILE_S = 2.0, 30.0  # how long `check_artifact_store` waits for an answer

_S3 = ("s3", {"boto3": "boto3"})
_AZURE = {"azure.identity": "azure-identity"}
# By scheme: msdf's extra, and the package that brings each module.
_FOR_ARTIFACTS = {
    "s3": _S3,
    "r2": _S3,
    "b2": _S3,
    "gs": ("gcs", {"google.cloud.storage": "google-cloud-storage"}),
    "wasbs": ("azure", {"azure.storage.blob": "azure-storage-blob"} | _AZURE),
    "abfss": ("azure", {"azure.storage.filedatalake": "azure-storage-file-datalake"} | _AZURE),
    "sftp": ("", {"pysftp": "pysftp"}),
    "azureml": ("", {"azureml.mlflow": "azureml-mlflow"}),
}
_DRIVERS = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "mysqldb": "mysqlclient"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_BUILT_IN = ("", "file", "http", "https", "databricks", "databricks-uc", "uc")

_OPENING = threading.Lock()  # Alembic, which sets up a store's tables, keeps global state
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: "pool options" not in str(record.msg))

_ARTIFACTS = "mlartifacts"
# MLflow keeps absolute locations in these, and has no call that changes them.
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def own_uri(out: Path) -> str:
    return URL.create("sqlite", database=str(out.resolve() / OWN_STORE)).render_as_string()


def named_uri(named: str | None) -> str | None:
    uri = named or os.environ.get("MLFLOW_TRACKING_URI")
    return _absolute(uri) if uri else None


def tracking_uri(named: str | None, out: Path) -> str:
    return named_uri(named) or own_uri(out)


def registry_uri() -> str | None:
    """The model registry, if it is separate from the tracking store. `mlflow.set_registry_uri` also sets this."""
    uri = os.environ.get("MLFLOW_REGISTRY_URI")
    return _absolute(uri) if uri else None


def sqlite_file(uri: str) -> Path | None:
    name = make_url(uri).database if uri.startswith(("sqlite:///", "sqlite+pysqlite:///")) else None
    return Path(name) if name and not name.startswith((":memory:", "file:")) else None


def _is_folder(uri: str) -> bool:
    return uri.startswith("file:") or not ("://" in uri or uri.startswith(("databricks", "uc:")))


def _absolute(uri: str) -> str:
    """The URI with an absolute path, which names the same store from any directory and after a Ray job ends."""
    home = lasting_directory()
    if file := sqlite_file(uri):
        as_typed = home / uri.partition(":///")[2]  # a % in a folder's name need not be an escape
        file = as_typed if as_typed.is_file() and not (home / file).exists() else home / file
        return make_url(uri).set(database=str(file.parent.resolve() / file.name)).render_as_string()
    if _is_folder(uri) and not uri.startswith(("/", "file:/")):
        return (home / unquote(uri.removeprefix("file:"))).resolve().as_uri()
    return uri


def import_mlflow() -> Any:
    silence_telemetry()
    # The mirror does the retrying. MLflow's own retries take minutes, and can create a run twice.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    import mlflow

    return mlflow


def check_uris(tracking: TrackingConfig) -> None:
    """Refuses a store that MLflow could never use. Opens nothing, and does not import MLflow."""
    with within("tracking.uri" if tracking.uri else "MLFLOW_TRACKING_URI"):
        check_uri(tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"))
    if tracking.register_as:
        with within("MLFLOW_REGISTRY_URI"):
            check_uri(registry_uri())


def check_uri(uri: str | None) -> None:
    if not uri:
        return
    if _is_folder(uri) and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise UserError(
            f"MLflow no longer takes a folder, such as '{public_uri(uri)}', as its store. Give a server or a database, "
            "such as sqlite:///mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true."
        )
    _check_store_packages(uri)


def check_artifact_store(tracking: TrackingConfig) -> None:
    """Asks the store where artifacts go, and refuses if a package for that is missing. Skips a store that is slow."""
    uri = named_uri(tracking.uri)
    if not uri or ((file := sqlite_file(uri)) and not file.exists()):
        return  # a new SQLite store keeps its artifacts beside it
    import_mlflow()  # before the wait below begins
    locations: list[str] = []

    def ask() -> None:
        with suppress(Exception):
            locations.append(open_experiment(connect(uri), tracking.experiment).artifact_location or "")

    asking = threading.Thread(target=ask, daemon=True)
    level = (log := logging.getLogger("mlflow")).level
    log.setLevel(logging.CRITICAL)  # the study's log, which hides credentials, is not open yet
    try:
        asking.start()
        asking.join(_FILE_S if file else _SERVER_S)
    finally:
        log.setLevel(level)
    for location in locations:
        _check_artifact_packages(location)


def _check_artifact_packages(location: str) -> None:
    extra, packages = _FOR_ARTIFACTS.get(location.partition(":")[0], ("", {}))
    if missing := [package for module, package in packages.items() if not _is_installed(module)]:
        remedy = f"Install msdf's extra, msdf[{extra}], or run" if extra else "Run"
        raise UserError(
            f"MLflow keeps this experiment's artifacts in {public_uri(location)}, and lacks a package for that. "
            f"{remedy}: pip install {' '.join(missing)}"
        )


def _check_store_packages(uri: str) -> None:
    scheme = uri.partition(":")[0].lower() if "://" in uri else ""
    if scheme.partition("+")[0] in _DATABASES:
        try:
            (dialect := make_url(uri).get_dialect()).import_dbapi()
        except ImportError:
            driver = _DRIVERS.get(dialect.driver, dialect.driver)
            raise UserError(f"{public_uri(uri)} needs a database driver. Run: pip install {driver}") from None
        except (ArgumentError, ValueError):  # their messages may quote the password
            raise UserError(f"SQLAlchemy cannot read {public_uri(uri)}, or does not know its driver.") from None
    elif scheme not in _BUILT_IN and not any(
        entry_points(group=f"mlflow.{kind}_store", name=scheme) for kind in ("tracking", "model_registry")
    ):
        remedy = "Run: pip install azureml-mlflow" if scheme == "azureml" else "Give http(s):// or a database's URI."
        raise UserError(f"MLflow has no plugin for {public_uri(uri)}. {remedy}")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent is missing
        return False


def connect(uri: str, registry: str | None = None) -> Any:
    mlflow, registry = import_mlflow(), registry or uri
    # A pooled connection would outlive the file, which may be moved or replaced while this process lives.
    for each in {uri, registry}:
        if store := sqlite_file(each):
            with _OPENING, variables({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}):
                prepare_sqlite(store)
                mlflow.MlflowClient(each, each).search_registered_models(max_results=1)  # opens both engines
    return mlflow.MlflowClient(uri, registry)


def open_experiment(client: Any, name: str) -> Any:
    if not (found := client.get_experiment_by_name(name)):
        beside = artifacts_beside(store) if (store := sqlite_file(client.tracking_uri)) else None
        try:
            # Without this tag, MLflow's interface opens on its pages for generative models.
            client.create_experiment(name, beside, {"mlflow.experimentKind": "custom_model_development"})
        except import_mlflow().MlflowException as error:
            if not already_exists(error):  # another study may have been quicker
                raise
        found = client.get_experiment_by_name(name)
    if found.lifecycle_stage != "active":
        raise UserError(f"the experiment '{name}' is deleted; restore it, or set tracking.experiment")
    return found


def already_exists(error: Any) -> bool:
    return error.error_code in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")


def artifacts_at(client: Any, location: str) -> Any:
    """Bypasses the client, which caches locations by run id: a copied store has the same ids in another place."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    _check_artifact_packages(location)
    uri = client.tracking_uri
    return get_artifact_repository(add_databricks_profile_info_to_artifact_uri(location, uri), tracking_uri=uri)


def artifacts_beside(store: Path) -> str:
    return store.with_name(_ARTIFACTS).as_uri()


def is_made(store: Path) -> bool:
    return store.is_file() and store.stat().st_size > 0


def prepare_sqlite(store: Path) -> None:
    _create(store)
    _repoint_artifacts(store)


def _create(store: Path) -> None:
    """Builds the store under a lock and a temporary name. A migration that runs twice or is cut short ruins it."""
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
                # MLflow would put the Default experiment's artifacts in the working directory.
                database.execute("update experiments set artifact_location = ?", [artifacts_beside(store)])


def _repoint_artifacts(store: Path) -> None:
    """After a store was moved or copied, points it at the artifacts that came with it."""
    if not os.access(store, os.W_OK):
        return
    here = artifacts_beside(store)
    in_study = store.name == OWN_STORE and StudyFolder(store.parent).header_path.exists()
    with closing(sqlite3.connect(store, timeout=60)) as database, database:
        if not database.execute("select 1 from sqlite_master where name = 'logged_models'").fetchall():
            return  # an older schema, which MLflow itself will report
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
