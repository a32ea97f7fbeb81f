"""The packages that MLflow needs for some stores, and does not install."""

from importlib.metadata import entry_points
from importlib.util import find_spec

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from msdf.config.secrets import public_uri
from msdf.errors import UserError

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


def check_artifact_packages(location: str) -> None:
    extra, packages = _FOR_ARTIFACTS.get(location.partition(":")[0], ("", {}))
    if missing := [package for module, package in packages.items() if not _is_installed(module)]:
        remedy = f"Install msdf's extra, msdf[{extra}], or run" if extra else "Run"
        raise UserError(
            f"MLflow keeps this experiment's artifacts in {public_uri(location)}, and lacks a package for that. "
            f"{remedy}: pip install {' '.join(missing)}"
        )


def check_store_packages(uri: str) -> None:
    scheme = uri.partition(":")[0].lower() if "://" in uri else ""
    if scheme.partition("+")[0] in _DATABASES:
        try:
            (dialect := make_url(uri).get_dialect()).import_dbapi()
        except ImportError:
            driver = _DRIVERS.get(dialect.driver, dialect.driver)
            raise UserError(f"{public_uri(uri)} needs a database driver. Run: pip install {driver}") from None
        except (ArgumentError, ValueError):  # whose words may hold part of the password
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
