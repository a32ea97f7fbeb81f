"""A job file and its overrides, merged and checked, remembering which value came from where."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.config.documents import JOBS, locate, parse_yaml, read_mapping
from msdf.config.origin import Origin
from msdf.config.paths import DATA_FILES, SPLITS, anchored, in_folder, portable
from msdf.config.schema import Job, flatten
from msdf.config.validation import applicable, arch_of, check_keys, make_job
from msdf.errors import UserError
from msdf.models.heads.options import BUILT_IN

__all__ = ["IN_MEMORY", "JobSource", "Request", "make_request", "parse_overrides", "portable"]

IN_MEMORY = "(in memory)"
_JOB_SUFFIXES = (".yaml", ".yml", ".json")

JobSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Request:
    written: Settings  # in the job file: a searched key's value is the first trial's
    pinned: Settings  # on the command line: never searched
    tables: dict[str, Any]  # DataFrames and Datasets, by split
    job: Job
    home: Path  # the job file's folder
    origin: Origin = field(default_factory=Origin)

    @property
    def given(self) -> Settings:
        return self.origin.defaults | self.written | self.pinned

    def continuing(self, origin: Origin) -> "Request":
        request = replace(self, origin=origin)
        return replace(request, job=make_job(applicable(request.given)))

    def check_options(self, archs: Iterable[str]) -> None:
        """Refuse an option that none of the study's architectures has, or a value that one of them cannot take."""
        archs = list(archs)
        check_keys(self.pinned, archs)
        # Another architecture on the command line leaves the job file's own options behind.
        check_keys(self.written, [arch_of(self.written), *archs])
        for arch in archs:
            make_job(applicable(self.given | {"model.arch": arch}))


def parse_overrides(arguments: Iterable[str]) -> Settings:
    """KEY=VALUE, where a value is plain text, null, or a YAML list or mapping."""
    settings: Settings = {}
    for argument in arguments:
        if not isinstance(argument, str):
            raise UserError("After the job, give settings as 'KEY=VALUE' or by section, such as train={'lr': 3e-5}.")
        key, equals, value = argument.partition("=")
        if not (key and equals) or key.startswith("-"):
            raise UserError(f"'{argument}' is not KEY=VALUE. {_how_to_write(argument)}")
        structured = value.startswith(("[", "{")) or value in ("null", "")
        settings |= flatten({key.strip(): parse_yaml(value, f"The value of {key}") if structured else value})
    return settings


def _how_to_write(argument: str) -> str:
    if argument.endswith(_JOB_SUFFIXES[:2]) and "=" not in argument:
        return "Only the first argument can be a job file."
    if os.path.exists(argument):
        return f"A data file is given as data.train={argument}."
    return "A setting has no dashes and no spaces around its '=', such as train.lr=3e-5."


def make_request(job: JobSource, overrides: Settings) -> Request:
    """With neither a job nor training data, the job is the demo."""
    if job is None and not any(key.startswith("data.") and key != "data.max_rows" for key in overrides):
        job = "demo"
    written, home = _read_job(job)
    written, pinned = anchored(_plain(written), home), anchored(_plain(overrides), Path())
    # Which architectures the study has is known only once its space or plan is read.
    check_keys(written | pinned, [arch_of(written), arch_of(written | pinned), *BUILT_IN])

    tables = {}
    for split in SPLITS:
        value = (written | pinned).get(f"data.{split}")
        if not isinstance(value, str | list | None):
            tables[split], pinned[f"data.{split}"] = value, IN_MEMORY
    written, pinned = _with_data_found(written, pinned, home)
    checked = make_job(applicable(written | pinned))
    if checked.data.train is None:
        raise UserError("There is no training data. Set data.train to a labelled file, such as data.train=reviews.csv.")
    return Request(written, pinned, tables, checked, home)


def _read_job(job: JobSource) -> tuple[Settings, Path]:
    if job is None or isinstance(job, Mapping):
        return flatten(dict(job or {})), Path()
    if not isinstance(job, str | os.PathLike):
        raise UserError(f"A job is a file or a dict, not a {type(job).__name__}. Give data as data={{'train': ...}}.")
    path = locate(os.fspath(job), JOBS, "job file")
    if path.suffix.lower() not in _JOB_SUFFIXES:
        raise UserError(f"'{job}' is not a .yaml job file. A data file is given as data.train={job}.")
    return flatten(read_mapping(path)), path.parent


def _with_data_found(written: Settings, pinned: Settings, home: Path) -> tuple[Settings, Settings]:
    pinned = anchored(pinned, Path(), DATA_FILES)
    folder = (written | pinned).get("data.folder")
    if folder is not None and os.path.isdir(str(folder)):
        elsewhere = {key: value for key, value in pinned.items() if key in DATA_FILES and os.path.exists(str(value))}
        return in_folder(written, Path(folder).absolute()), in_folder(pinned, Path(folder).absolute()) | elsewhere
    if folder is not None and ("data.folder" in pinned or "data.train" not in pinned):
        raise UserError(f"data.folder: there is no folder '{folder}'. Set data.folder to where the data files are.")
    return anchored(written, home, DATA_FILES), pinned


def _plain(value: Any) -> Any:
    """Python's paths, tuples, ranges and NumPy values as YAML would give them."""
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
