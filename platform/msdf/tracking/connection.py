"""Opens a store, its experiment and its artifacts."""

import logging
import threading
from typing import Any

from msdf.environment import variables
from msdf.errors import UserError
from msdf.tracking import sqlite
from msdf.tracking.packages import check_artifact_packages
from msdf.tracking.store import import_mlflow, sqlite_file

mlflow = import_mlflow()
_OPENING = threading.Lock()  # Alembic's state is global
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: "pool options" not in str(record.msg))


def connect(uri: str, registry: str | None = None) -> Any:
    registry = registry or uri
    # A pooled connection would outlive the file, which may be moved or replaced while this process lives.
    for each in {uri, registry}:
        if store := sqlite_file(each):
            with _OPENING, variables({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}):
                sqlite.create(store)
                sqlite.follow(store)
                mlflow.MlflowClient(each, each).search_registered_models(max_results=1)  # opens both engines
    return mlflow.MlflowClient(uri, registry)


def open_experiment(client: Any, name: str) -> Any:
    if not (found := client.get_experiment_by_name(name)):
        beside = sqlite.artifacts_beside(store) if (store := sqlite_file(client.tracking_uri)) else None
        try:
            # Without this tag the interface opens on its pages for generative models.
            client.create_experiment(name, beside, {"mlflow.experimentKind": "custom_model_development"})
        except mlflow.MlflowException as error:
            if not already_exists(error):  # another study may have been quicker
                raise
        found = client.get_experiment_by_name(name)
    if found.lifecycle_stage != "active":
        raise UserError(f"the experiment '{name}' is deleted; restore it, or set tracking.experiment")
    return found


def already_exists(error: Any) -> bool:
    return error.error_code in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")


def artifacts_at(client: Any, location: str) -> Any:
    """Not through the client, which remembers a location by its run's id. A copied store has the same ids."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    check_artifact_packages(location)
    uri = client.tracking_uri
    return get_artifact_repository(add_databricks_profile_info_to_artifact_uri(location, uri), tracking_uri=uri)
