"""The winner as an MLflow model: logging it, registering it, and finding its files again."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from sqlalchemy.exc import SQLAlchemyError

import msdf
from msdf.config.secrets import redact
from msdf.environment import variables
from msdf.errors import UserError, first_line
from msdf.files import PARTIAL_PREFIX, replacing
from msdf.models.saved import CARD, WEIGHTS, read_card
from msdf.tasks.task import load_task
from msdf.tracking.store import (
    already_exists,
    artifacts_at,
    check_uri,
    connect,
    import_mlflow,
    named_uri,
    registry_uri,
    sqlite_file,
)

_NEEDED = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "pydantic", "pandas", "pyarrow", "mlflow")


def model_tag(trials: str) -> str:
    """The parent run's tag that holds the id of a winner's logged model, or its path among the run's artifacts."""
    return f"msdf.model.{trials}"


def log_model(
    client: Any, parent_id: str, trials: str, trial_run_id: str, saved: Path, register_as: str | None
) -> dict[str, str]:
    """Logs a winner once, and returns its URIs. Avoids MLflow's fluent calls, which change the caller's active run."""
    parent, tag = client.get_run(parent_id), model_tag(trials)
    known, path = parent.data.tags.get(tag), f"model-{trials}-{trial_run_id[:8]}"
    model_id = None if known == path else known or _create_logged_model(client, parent, tag)
    if model_id:
        source, uri = _complete_logged_model(client, parent, model_id, saved), f"models:/{model_id}"
    else:  # a server without logged models keeps it among the parent run's artifacts
        source, uri = f"{parent.info.artifact_uri}/{path}", f"runs:/{parent_id}/{path}"
        if not known:
            with _packaged(saved, parent_id, None) as folder:
                artifacts_at(client, parent.info.artifact_uri).log_artifacts(folder, path)
            client.set_tag(parent_id, tag, path)
    if not register_as:
        return {"model_uri": uri}
    number = _register(client, parent_id, register_as, source, model_id)
    return {"model_uri": uri, "registered_uri": f"models:/{register_as}/{number}"}


def _create_logged_model(client: Any, parent: Any, tag: str) -> str | None:
    """Its id, or None from a server without logged models, such as MLflow 2 and Azure ML."""
    try:
        model_id = client.create_logged_model(parent.info.experiment_id, "model", parent.info.run_id).model_id
    except import_mlflow().MlflowException as error:
        if error.get_http_status_code() in (404, 501) or "error code 405" in error.message:
            return None
        raise
    client.set_tag(parent.info.run_id, tag, model_id)  # before the upload, so that a retry finds the same model
    return model_id


def _complete_logged_model(client: Any, parent: Any, model_id: str, saved: Path) -> str:
    """Uploads its files if they are missing, and returns their location."""
    location = (model := client.get_logged_model(model_id)).artifact_location
    is_lost = location.startswith("file:") and not artifacts_at(client, location).list_artifacts()
    if model.status != "READY" or is_lost:
        with _packaged(saved, parent.info.run_id, model_id) as folder:
            artifacts_at(client, location).log_artifacts(folder)
        _link_weights(saved, location)
        client.finalize_logged_model(model_id, "READY")
    if all(output.model_id != model_id for output in parent.outputs.model_outputs):
        client.log_outputs(parent.info.run_id, [import_mlflow().entities.LoggedModelOutput(model_id, 0)])
    return location


def _link_weights(saved: Path, location: str) -> None:
    """In the study's own folder, MLflow's copy becomes a second name of the saved model's file.

    A new model replaces that file and never writes into it, so an earlier version keeps its weights.
    """
    copy = Path(url2pathname(urlparse(location).path), "data", saved.name, WEIGHTS)
    if location.startswith("file:") and copy.resolve().is_relative_to(saved.parent.resolve()):
        with suppress(OSError), replacing(copy) as link:  # some file systems have no hard links
            link.hardlink_to(saved / WEIGHTS)


@contextmanager
def _packaged(saved: Path, run_id: str, model_id: str | None) -> Iterator[str]:
    """A temporary folder that holds the saved model in MLflow's format."""
    with tempfile.TemporaryDirectory(dir=saved.parent, prefix=PARTIAL_PREFIX) as scratch:
        _save(saved, target := Path(scratch, "model"), run_id, model_id)
        yield str(target)


# Otherwise MLflow adds the uv.lock of the working directory, which a server installs in place of the requirements.
@variables({"MLFLOW_UV_AUTO_DETECT": "false"})
def _save(source: Path, target: Path, run_id: str, model_id: str | None) -> None:
    mlflow = import_mlflow()
    types, card = mlflow.types, read_card(source)
    answer_types = load_task(card.labels, card.task).answer_types
    paired = bool(card.job["data"].get("pair"))
    example = {"text": ["A text to classify."]} | ({"pair": ["Its second text."]} if paired else {})
    signature = mlflow.models.ModelSignature(
        # MLflow gives a plain list as the column 0, and drops any column that the signature lacks.
        types.Schema(
            [types.ColSpec("string", name, required=paired) for name in (("text", "pair") if paired else (0, "text"))]
        ),
        types.Schema([types.ColSpec(kind, name) for name, kind in answer_types.items()]),
        types.ParamSchema([types.ParamSpec("probabilities", "boolean", False)]),
    )
    mlflow.pyfunc.save_model(
        str(target),
        loader_module="msdf.tracking.flavor",
        data_path=str(source),
        code_paths=[str(Path(msdf.__file__).parent)],  # msdf is on no package index
        signature=signature,
        input_example=example,
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _NEEDED],
        mlflow_model=mlflow.models.Model(run_id=run_id, model_id=model_id, metadata={"labels": card.labels}),
    )


def _register(client: Any, parent_id: str, name: str, source: str, model_id: str | None) -> str:
    """Returns the version. `source` is a location, as a registry would look up models:/ID in the default store."""
    try:
        client.create_registered_model(name)
    except import_mlflow().MlflowException as error:
        if not already_exists(error):
            raise
    # Some registries search by name alone, and MLflow's filters have no escape for a quote.
    for known in client.search_model_versions(f"run_id = '{parent_id}'" if "'" in name else f"name = '{name}'"):
        if (known.name, known.source) == (name, source):
            return known.version
    if registry_uri() not in (None, client.tracking_uri) and not client.tracking_uri.startswith("databricks"):
        model_id = None  # a separate registry does not know this id
    return client.create_model_version(name, source, parent_id, model_id=model_id).version


@contextmanager
def downloaded(uri: str, tracking_uri: str | None) -> Iterator[Path]:
    """The saved model's folder inside an MLflow model."""
    check_uri(tracking_uri)
    tracking = named_uri(tracking_uri) or registry_uri()
    if not tracking:
        raise UserError(f"To find {uri}, set MLFLOW_TRACKING_URI to the tracking_uri in the study's summary.json.")
    registry = registry_uri() or tracking
    for file in filter(None, map(sqlite_file, (tracking, registry))):
        if not file.is_file():  # MLflow would create an empty one
            raise UserError(f"To find {uri}: there is no MLflow store '{file}'. Has its folder been moved?")
    mlflow = import_mlflow()
    named = {"MLFLOW_TRACKING_URI": tracking} | ({"MLFLOW_REGISTRY_URI": registry} if registry_uri() else {})
    with tempfile.TemporaryDirectory() as scratch:
        try:
            connect(tracking, registry)
            with variables(named):  # MLflow looks up models:/ by these, whatever it is given
                mlflow.artifacts.download_artifacts(uri, dst_path=scratch, tracking_uri=tracking, registry_uri=registry)
        except (mlflow.MlflowException, OSError, ImportError, sqlite3.Error, SQLAlchemyError) as error:
            raise UserError(f"MLflow cannot give {uri}: {redact(first_line(error), tracking_uri)}") from None
        if (card := next(Path(scratch).rglob(CARD), None)) is None:
            raise UserError(f"{uri} is not a model that msdf saved.")
        yield card.parent
