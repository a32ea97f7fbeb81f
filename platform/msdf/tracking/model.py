"""The winner as an MLflow model: logging it, registering it, and finding its files again."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy.exc import SQLAlchemyError

import msdf
from msdf.config.secrets import redact
from msdf.environment import variables
from msdf.errors import UserError, first_line
from msdf.files import PARTIAL_PREFIX
from msdf.serving.saved import CARD, read_card
from msdf.tracking.connection import already_exists, artifacts_at, connect
from msdf.tracking.preflight import check_uri
from msdf.tracking.store import import_mlflow, named_uri, registry_uri, sqlite_file

if TYPE_CHECKING:
    from msdf.tracking.writer import Writer

mlflow = import_mlflow()
_NEEDED = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "pydantic", "pandas", "pyarrow", "mlflow")


def model_tag(trial: int) -> str:
    """The parent run's tag that holds the id of a winner's logged model, or its path among the run's artifacts."""
    return f"msdf.model.{trial}"


def log_model(writer: "Writer", trial: int) -> dict[str, str]:
    """Once for each winner. Through the client alone, as MLflow's fluent calls would change the caller's active run."""
    known, path = writer.parent_tags.get(model_tag(trial)), f"model-{trial}-{writer.runs[trial].id[:8]}"
    model_id = None if known == path else known or _create_logged_model(writer, trial)
    if model_id:
        source, uris = _complete_logged_model(writer, model_id), {"model_uri": f"models:/{model_id}"}
    else:
        source, uris = f"{writer.parent_location}/{path}", {"model_uri": f"runs:/{writer.parent_id}/{path}"}
        if not known:
            _upload(writer, writer.parent_location, path=path)
            writer.client.set_tag(writer.parent_id, model_tag(trial), path)
    if name := writer.plan.job.tracking.register_as:
        uris["registered_uri"] = f"models:/{name}/{_register(writer, name, source, model_id)}"
    return uris


def _create_logged_model(writer: "Writer", trial: int) -> str | None:
    """None from a server without logged models, such as MLflow 2 and Azure ML."""
    try:
        model_id = writer.client.create_logged_model(writer.experiment_id, "model", writer.parent_id).model_id
    except mlflow.MlflowException as error:
        if error.get_http_status_code() in (404, 501) or "error code 405" in error.message:
            return None
        raise
    # At once, so that an upload that breaks off is taken up again.
    writer.client.set_tag(writer.parent_id, model_tag(trial), model_id)
    return model_id


def _complete_logged_model(writer: "Writer", model_id: str) -> str:
    """Returns where its files are."""
    client = writer.client
    location = (model := client.get_logged_model(model_id)).artifact_location
    is_lost = location.startswith("file:") and not artifacts_at(client, location).list_artifacts()
    if model.status != "READY" or is_lost:
        _upload(writer, location, model_id)
        client.finalize_logged_model(model_id, "READY")
    if all(output.model_id != model_id for output in client.get_run(writer.parent_id).outputs.model_outputs):
        client.log_outputs(writer.parent_id, [mlflow.entities.LoggedModelOutput(model_id, 0)])
    return location


def _upload(writer: "Writer", location: str, model_id: str | None = None, path: str | None = None) -> None:
    with tempfile.TemporaryDirectory(dir=writer.plan.out, prefix=PARTIAL_PREFIX) as scratch:
        _save(writer.plan.out / "model", Path(scratch, "model"), writer.parent_id, model_id)
        artifacts_at(writer.client, location).log_artifacts(str(Path(scratch, "model")), path)


# Or MLflow adds the uv.lock of the working directory, and a server installs that in place of the requirements.
@variables({"MLFLOW_UV_AUTO_DETECT": "false"})
def _save(source: Path, target: Path, run_id: str, model_id: str | None) -> None:
    types = mlflow.types
    signature = mlflow.models.ModelSignature(
        types.Schema([types.ColSpec("string", "text")]),
        types.Schema([types.ColSpec("string", "label"), types.ColSpec("double", "confidence")]),
    )
    mlflow.pyfunc.save_model(
        str(target),
        loader_module="msdf.tracking.flavor",
        data_path=str(source),
        code_paths=[str(Path(msdf.__file__).parent)],  # msdf is on no package index
        signature=signature,
        input_example={"text": ["A text to classify."]},
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _NEEDED],
        mlflow_model=mlflow.models.Model(
            run_id=run_id, model_id=model_id, metadata={"labels": read_card(source).labels}
        ),
    )


def _register(writer: "Writer", name: str, source: str, model_id: str | None) -> str:
    """`source` is not models:/ID, which a database registry would look up in the process's default store."""
    client = writer.client
    try:
        client.create_registered_model(name)
    except mlflow.MlflowException as error:
        if not already_exists(error):
            raise
    # Some registries search by name alone, and MLflow's filters have no escape for a quote.
    for known in client.search_model_versions(f"run_id = '{writer.parent_id}'" if "'" in name else f"name = '{name}'"):
        if (known.name, known.source) == (name, source):
            return known.version
    if (registry_uri() or writer.uri) != writer.uri and not writer.uri.startswith("databricks"):
        model_id = None  # another server would look for it among its own
    return client.create_model_version(name, source, writer.parent_id, model_id=model_id).version


@contextmanager
def downloaded(uri: str, tracking_uri: str | None) -> Iterator[Path]:
    """The saved model's folder inside an MLflow model."""
    check_uri(tracking_uri)
    tracking = named_uri(tracking_uri) or registry_uri()
    if not tracking:
        raise UserError(f"To find {uri}, set MLFLOW_TRACKING_URI to the tracking_uri in the study's summary.json.")
    registry = registry_uri() or tracking
    for file in filter(None, map(sqlite_file, (tracking, registry))):
        if not file.is_file():  # which MLflow would make
            raise UserError(f"To find {uri}: there is no MLflow store '{file}'. Has its folder been moved?")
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
