"""The winner as an MLflow model: logging it, registering it, and finding its files again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import msdf
from msdf.config.secrets import redact
from msdf.environment import variables
from msdf.errors import UserError, first_line
from msdf.files import PARTIAL_PREFIX
from msdf.serving.saved import CARD, read_card
from msdf.tracking.store import import_mlflow

if TYPE_CHECKING:
    from msdf.tracking.writer import Writer

mlflow = import_mlflow()
_NEEDED = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "pydantic", "pandas", "pyarrow", "mlflow")


def log_model(writer: "Writer", trial: int) -> dict[str, str]:
    """Once for each winner. Through the client alone, as MLflow's fluent calls would change the caller's active run."""
    client, tag = writer.client, f"msdf.model.{trial}"
    if not (model_id := writer.parent_tags.get(tag)):
        model_id = client.create_logged_model(writer.experiment_id, "model", writer.parent_id).model_id
        client.set_tag(writer.parent_id, tag, model_id)  # at once, so that an upload that breaks off is taken up again
    if client.get_logged_model(model_id).status != "READY":
        with tempfile.TemporaryDirectory(dir=writer.plan.out, prefix=PARTIAL_PREFIX) as scratch:
            _save(writer.plan.out / "model", Path(scratch, "model"), writer.parent_id, model_id)
            client.log_model_artifacts(model_id, str(Path(scratch, "model")))
        client.finalize_logged_model(model_id, "READY")
    if all(output.model_id != model_id for output in client.get_run(writer.parent_id).outputs.model_outputs):
        client.log_outputs(writer.parent_id, [mlflow.entities.LoggedModelOutput(model_id, 0)])
    uris = {"model_uri": f"models:/{model_id}"}
    if name := writer.plan.job.tracking.register_as:
        uris["registered_uri"] = f"models:/{name}/{_register(writer, name, model_id)}"
    return uris


# Or MLflow adds the uv.lock of the working directory, and a server installs that in place of the requirements.
@variables({"MLFLOW_UV_AUTO_DETECT": "false"})
def _save(source: Path, target: Path, run_id: str, model_id: str) -> None:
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


def _register(writer: "Writer", name: str, model_id: str) -> str:
    client = writer.client
    # Not models:/ID, which a database registry would look up in the process's default store and not in ours.
    source = client.get_logged_model(model_id).artifact_location
    try:
        client.create_registered_model(name)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    for known in client.search_model_versions(f"run_id = '{writer.parent_id}'"):
        if (known.name, known.source) == (name, source):
            return known.version
    return client.create_model_version(name, source, writer.parent_id, model_id=model_id).version


@contextmanager
def downloaded(uri: str, tracking_uri: str | None) -> Iterator[Path]:
    """The saved model's folder inside an MLflow model."""
    if not (tracking_uri or mlflow.is_tracking_uri_set()):
        raise UserError(f"To find {uri}, set MLFLOW_TRACKING_URI to the tracking_uri in the study's summary.json.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            mlflow.artifacts.download_artifacts(
                uri, dst_path=scratch, tracking_uri=tracking_uri, registry_uri=tracking_uri
            )
        except (mlflow.MlflowException, OSError) as error:
            raise UserError(f"MLflow cannot give {uri}: {redact(first_line(error), tracking_uri)}") from None
        if (card := next(Path(scratch).rglob(CARD), None)) is None:
            raise UserError(f"{uri} is not a model that msdf saved.")
        yield card.parent
