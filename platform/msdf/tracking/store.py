"""Which MLflow store and registry a study uses, and MLflow itself, imported with its outside calls off."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sqlalchemy import URL, make_url

from msdf.config.paths import lasting_directory
from msdf.environment import silence_telemetry

OWN_STORE = "mlflow.db"


def own_uri(out: Path) -> str:
    return URL.create("sqlite", database=str(out.resolve() / OWN_STORE)).render_as_string()


def named_uri(named: str | None) -> str | None:
    uri = named or os.environ.get("MLFLOW_TRACKING_URI")
    return _lasting(uri) if uri else None


def tracking_uri(named: str | None, out: Path) -> str:
    return named_uri(named) or own_uri(out)


def registry_uri() -> str | None:
    """Where it is not the tracking store. `mlflow.set_registry_uri` sets this variable too."""
    uri = os.environ.get("MLFLOW_REGISTRY_URI")
    return _lasting(uri) if uri else None


def sqlite_file(uri: str) -> Path | None:
    name = make_url(uri).database if uri.startswith(("sqlite:///", "sqlite+pysqlite:///")) else None
    return Path(name) if name and not name.startswith((":memory:", "file:")) else None


def is_folder(uri: str) -> bool:
    return uri.startswith("file:") or not ("://" in uri or uri.startswith(("databricks", "uc:")))


def _lasting(uri: str) -> str:
    """With an absolute path, so that it names the same store from any working directory, and after a Ray job."""
    home = lasting_directory()
    if file := sqlite_file(uri):
        as_typed = home / uri.partition(":///")[2]  # a % in a folder's name need not be an escape
        file = as_typed if as_typed.is_file() and not (home / file).exists() else home / file
        return make_url(uri).set(database=str(file.parent.resolve() / file.name)).render_as_string()
    if is_folder(uri) and not uri.startswith(("/", "file:/")):
        return (home / unquote(uri.removeprefix("file:"))).resolve().as_uri()
    return uri


def import_mlflow() -> Any:
    silence_telemetry()
    # MLflow's own retries take minutes, and one that repeats a request for a new run makes two. The mirror retries.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    import mlflow

    return mlflow
