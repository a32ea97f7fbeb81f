"""Where the paths in a job point."""

import os
from collections.abc import Iterable
from pathlib import Path

from msdf.config.base import Settings

SPLITS = ("train", "validation", "test")
DATA_FILES = (*(f"data.{split}" for split in SPLITS), "data.label_names")
# A name such as `msdf` or `owner/model` is a path only where there is something of the right kind.
OTHER_FILES = {
    "data.folder": os.path.isdir,
    "model.encoder": os.path.isdir,
    "model.arch": os.path.isfile,
    "search.space": os.path.isfile,
    "ablation.plan": os.path.isfile,
    "ablation.start_from": os.path.isdir,
}


def anchored(settings: Settings, home: Path, keys: Iterable[str] = OTHER_FILES) -> Settings:
    """Paths are looked for in `home` first, then left to the working directory."""
    result = dict(settings)
    for key in keys:
        if isinstance(value := settings.get(key), str):
            value = os.path.expanduser(value)
            path, colon, name = value.rpartition(":") if key == "model.arch" else (value, "", "")
            found = path and OTHER_FILES.get(key, os.path.exists)(home / path)
            result[key] = f"{home / path}{colon}{name}" if found else value
    return result


def in_folder(settings: Settings, folder: Path) -> Settings:
    """A file's name is sought in the folder alone. A name without a suffix may also be a split's or a hub id."""
    return {
        key: str(folder / value) if key in DATA_FILES and isinstance(value, str) and Path(value).suffix else value
        for key, value in anchored(settings, folder.absolute(), DATA_FILES).items()
    }


def portable(settings: Settings) -> Settings:
    """The same settings with absolute paths, so that they hold from any working directory."""
    return anchored(settings, Path.cwd(), [*DATA_FILES, *OTHER_FILES])


def lasting_directory() -> Path:
    """Where a relative `out` goes. A Ray job's working directory is deleted with the job."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "runtime_resources" in Path.cwd().parts
    return Path(os.environ.get("MSDF_HOME", Path.home() / "msdf")) if in_job else Path()
