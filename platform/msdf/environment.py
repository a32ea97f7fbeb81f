"""Environment variables that hold for a block of code, and those that keep libraries from calling out."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}


def gpu_preview() -> bool:
    """Whether to use the GPU code that has not yet run on a GPU (docs/gpu.md)."""
    return os.environ.get("MSDF_GPU_PREVIEW") == "1"


def silence_telemetry() -> None:
    """For good: MLflow reads these long after it is imported. A value that the user set stands."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def lasting_directory() -> Path:
    """Where a relative `out` goes. A Ray job's working directory is deleted with the job."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "runtime_resources" in Path.cwd().parts
    return Path(os.environ.get("MSDF_HOME", Path.home() / "msdf")) if in_job else Path()
