"""Which MLflow store a study uses, and MLflow itself, imported with its outside calls off."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msdf.environment import silence_telemetry


def own_uri(out: Path) -> str:
    return f"sqlite:///{quote(str(out.resolve() / 'mlflow.db'))}"


def tracking_uri(named: str | None, out: Path) -> str:
    uri = named or os.environ.get("MLFLOW_TRACKING_URI") or own_uri(out)
    # An absolute path, so that summary.json names the same file from any working directory.
    return re.sub(r"^sqlite:///(?![/:])", lambda start: f"{start[0]}{quote(str(Path.cwd()))}/", uri)


def import_mlflow() -> Any:
    silence_telemetry()
    # MLflow's own retries take minutes, and one that repeats a request for a new run makes two. The mirror retries.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    import mlflow

    return mlflow
