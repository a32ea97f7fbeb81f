"""What would keep a study's results from MLflow for good, told before any training. An outage is not that."""

import logging
import os
import threading
from contextlib import suppress

from msdf.config.schema import TrackingConfig
from msdf.config.secrets import public_uri
from msdf.errors import UserError, within
from msdf.tracking.packages import check_artifact_packages, check_store_packages
from msdf.tracking.store import is_folder, named_uri, registry_uri, sqlite_file

_SERVER_S, _FILE_S = 2.0, 30.0  # how long the start waits to learn where artifacts go


def check_uris(tracking: TrackingConfig) -> None:
    """Opens nothing, and does not import MLflow."""
    with within("tracking.uri" if tracking.uri else "MLFLOW_TRACKING_URI"):
        check_uri(tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"))
    if tracking.register_as:
        with within("MLFLOW_REGISTRY_URI"):
            check_uri(registry_uri())


def check_uri(uri: str | None) -> None:
    if not uri:
        return
    if is_folder(uri) and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise UserError(
            f"MLflow no longer takes a folder, such as '{public_uri(uri)}', as its store. Give a server or a database, "
            "such as sqlite:///mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true."
        )
    check_store_packages(uri)


def check_artifact_store(tracking: TrackingConfig) -> None:
    """Only the store knows where an experiment's artifacts go. If it does not say soon, the mirror tells later."""
    uri = named_uri(tracking.uri)
    if not uri or ((file := sqlite_file(uri)) and not file.exists()):
        return  # they go beside the store
    from msdf.tracking.connection import connect, open_experiment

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
        check_artifact_packages(location)
