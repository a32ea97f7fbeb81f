"""A job file and its overrides, merged and checked, remembering which value came from where."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.config.documents import JOBS, locate, parse_yaml, read_mapping
from msdf.config.schema import Job, flatten
from msdf.config.validation import applicable, arch_of, check_keys, make_job
from msdf.errors import UserError

SPLITS = ("train", "validation", "test")
DATA_FILES = (*(f"data.{split}" for split in SPLITS), "data.label_names")
_OTHER_FILES = ("data.folder", "model.encoder", "model.arch", "search.space", "ablation.plan", "ablation.start_from")
IN_MEMORY = "(in memory)"

JobSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Request:
    written: Settings  # in the job file: a searched key's value is the first trial's
    pinned: Settings  # on the command line: never searched
    tables: dict[str, Any]  # DataFrames and Datasets, by split
    job: Job

    @property
    def given(self) -> Settings:
        return self.written | self.pinned


def parse_overrides(arguments: Iterable[str]) -> Settings:
    """KEY=VALUE, where a value is plain text, null, or a YAML list or mapping."""
    settings: Settings = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not (key and equals):
            hint = "" if argument.endswith((".yaml", ".yml")) else f" A data file is given as data.train={argument}."
            raise UserError(f"'{argument}' is not KEY=VALUE, and only the first argument can be a job file.{hint}")
        structured = value.startswith(("[", "{")) or value in ("null", "")
        settings[key.strip()] = parse_yaml(value, f"The value of {key}") if structured else value
    return flatten(settings)


def make_request(job: JobSource, overrides: Settings) -> Request:
    """With neither a job nor training data, the job is the demo."""
    pinned = _plain(overrides)
    if job is None and not any(key.startswith("data.") and key != "data.max_rows" for key in pinned):
        job = "demo"
    home = None
    if job is None or isinstance(job, Mapping):
        written = _plain(flatten(dict(job or {})))
    else:
        path = _job_file(os.fspath(job))
        written, home = flatten(read_mapping(path)), path.parent
    written, pinned = _anchored(written, _OTHER_FILES, home), _anchored(pinned, _OTHER_FILES, None)
    check_keys(written, dict.fromkeys([arch_of(written), arch_of(written | pinned)]))
    # Another architecture on the command line leaves the job file's own options behind.
    kept = applicable(written | pinned)
    written = {key: value for key, value in written.items() if key in kept}

    folder = (written | pinned).get("data.folder")
    if folder is not None and not Path(str(folder)).expanduser().is_dir():
        raise UserError(f"data.folder: there is no folder '{folder}'. Set data.folder to where the data files are.")
    written = _anchored(written, DATA_FILES, home if folder is None else Path(folder))
    pinned = _anchored(pinned, DATA_FILES, None if folder is None else Path(folder))

    tables = {}
    for split in SPLITS:
        value = (written | pinned).get(f"data.{split}")
        if not isinstance(value, str | list | None):
            tables[split], pinned[f"data.{split}"] = value, IN_MEMORY
    request = Request(written, pinned, tables, make_job(written | pinned))
    if request.job.data.train is None:
        raise UserError("There is no training data. Set data.train to a labelled file, such as data.train=reviews.csv.")
    return request


def _job_file(name: str) -> Path:
    path = locate(name, JOBS, "job file")
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise UserError(f"'{name}' is not a .yaml job file. A data file is given as data.train={name}.")
    return path


def _plain(settings: Settings) -> Settings:
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}


def _file_of(key: str, value: str) -> tuple[str, str]:
    """The path in a setting, and what follows it."""
    path, colon, name = value.rpartition(":")
    return (path, colon + name) if key == "model.arch" else (value, "")


def _anchored(settings: Settings, keys: Iterable[str], home: Path | None) -> Settings:
    """Paths are looked for beside the job file first, then left to the working directory."""
    result = dict(settings)
    for key in keys:
        if isinstance(value := settings.get(key), str):
            path, rest = _file_of(key, os.path.expanduser(value))
            result[key] = (str(home / path) if path and home and (home / path).exists() else path) + rest
    return result


def portable(settings: Settings) -> Settings:
    """The same settings with absolute paths, so that they hold from any working directory."""
    return _anchored(settings, DATA_FILES + _OTHER_FILES, Path.cwd())
