"""What the user asked for: a job file and its overrides, merged into one typed `Job`.

Settings flow one way. `make_request` reads them, `Request.job_with` adds a trial's changes, and
`search.trial_job` fills in what depends on the data and the encoder.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msdf.config.base import Settings
from msdf.config.documents import JOBS, locate, parse_yaml, read_mapping
from msdf.config.schema import Job, arch_of, check_keys, flatten, keys_for, make_job
from msdf.errors import UserError
from msdf.models.heads.options import BUILT_IN

# Version 0.1.0 lacked these keys. A study's digests leave them out while they are off, so its trials keep theirs.
_PLAIN_ENDING = {"train.epoch_margin": 0, "search.average": 0, "search.refit": False, "search.extend": False}
_PLAIN_MODEL = {"model.linear_probe": False, "model.temperature_scaling": False, "train.token_dropout": 0.0}
_LATER_KEYS = {"train.restarts": 0, "train.lora_rank": 0, "train.long_texts": "start", "ablation.tune": 0}
UNMARKED = {"model.mark_shared_tokens": False}
_LATER_OPEN_KEYS = ("data.positive", "data.min_precision", "train.rows", "search.direction", "search.start_from")
WHOLE_TEXTS = "whether some trial reads past the start of long texts"
LATER_SWITCHES = _PLAIN_MODEL | _PLAIN_ENDING | UNMARKED | _LATER_KEYS | dict.fromkeys([*_LATER_OPEN_KEYS, WHOLE_TEXTS])
# With these values, a study goes on as 0.1.0 began it.
FIRST_READING = {"data.same_text": "exact", "data.task": "classification", "data.split": "none"}
_FIRST_TRAINING = _PLAIN_MODEL | _PLAIN_ENDING | {"search.trials": 20}
# With these `data` keys, every labelled row of the train file is a training row.
WHOLE_FILE = {"split": "none", "test_share": 0, "folds": 2} | dict.fromkeys(["validation", "test", "time", "max_rows"])
FILES_OF = "the files of "


IN_MEMORY = "(in memory)"
_JOB_SUFFIXES = (".yaml", ".yml", ".json")

JobSource = str | os.PathLike[str] | Mapping[str, Any] | None

SPLITS = ("train", "validation", "test")
_DATA_FILES = (*(f"data.{split}" for split in SPLITS), "data.label_names")
# These keys also take names, such as `msdf` or `owner/model`. A value is a path only if it passes its test.
_OTHER_FILES = {
    "data.folder": os.path.isdir,
    "model.encoder": os.path.isdir,
    "model.arch": os.path.isfile,
    "search.space": os.path.isfile,
    "ablation.plan": os.path.isfile,
    "ablation.start_from": os.path.isdir,
    "search.start_from": os.path.isdir,
    "search.metric": os.path.isfile,
    "ablation.metric": os.path.isfile,
}
_CODE = ("model.arch", "search.metric", "ablation.metric")  # FILE.py:name


@dataclass(frozen=True)
class Origin:
    """What a stored study began with. It keeps these even if the hub or a later msdf would now choose otherwise.

    `Origin()` is that of a new study.
    """

    defaults: Settings = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # by encoder; 0.1.0 recorded the last part of its name
    # The seeds that an ablation skips, because its `start_from` study used them. An empty list marks an ablation
    # begun by 0.1.0, which reused the search's seed and gave the search's settings to every encoder.
    spent_seeds: list[int] | None = None
    recipes: int = 2  # the edition of the default recipes; those of the first do not look at the data
    earlier: list[dict[str, Any]] = field(default_factory=list)  # what it took from `search.start_from`

    @classmethod
    def of(cls, header: dict[str, Any]) -> "Origin":
        job, identity = header["job"], header["identity"]
        by_name = {key.removeprefix(FILES_OF): value for key, value in identity.items() if key.startswith(FILES_OF)}
        as_it_began: Settings = {} if "train.epoch_margin" in identity else _PLAIN_ENDING
        if "recipes" not in header:
            as_it_began = _FIRST_TRAINING
        if "long_columns" not in job["data"]:
            as_it_began = as_it_began | {"data.long_columns": "start"}
        if "mark_shared_tokens" not in job["model"]:
            as_it_began = as_it_began | UNMARKED
        return cls(
            as_it_began | header.get("defaults", FIRST_READING),
            header.get("commits", by_name),
            header.get("spent_seeds", [] if header["kind"] == "ablate" and job["ablation"]["start_from"] else None),
            header.get("recipes", 1),
            header.get("earlier", []),
        )

    def commit_of(self, source: str) -> str | None:
        return self.commits.get(source) or self.commits.get(Path(source).name)


@dataclass(frozen=True)
class Request:
    """Keeps the job file's values apart from the overrides, as searches and ablations treat them differently."""

    written: Settings  # from the job file: for a searched key, the first trial's value
    pinned: Settings  # from the command line: never searched
    tables: dict[str, Any]  # DataFrames and Datasets, by split
    home: Path  # the job file's folder
    origin: Origin = field(default_factory=Origin)
    detected: Settings = field(default_factory=dict)  # from the data, for keys that are left open

    @property
    def given(self) -> Settings:
        given = self.origin.defaults | self.written | self.pinned
        return given | {key: value for key, value in self.detected.items() if given.get(key) is None}

    @cached_property
    def job(self) -> Job:
        return self.job_with({})

    def job_with(self, changes: Settings) -> Job:
        """The job with a trial's changes. Options that belong to another architecture are left out."""
        settings = self.given | changes
        known = keys_for(arch_of(settings))
        return make_job({key: value for key, value in settings.items() if key in known})

    def without(self, keys: Collection[str]) -> "Request":
        """The request as if the user had not set these keys."""
        written = {key: value for key, value in self.written.items() if key not in keys}
        pinned = {key: value for key, value in self.pinned.items() if key not in keys}
        return replace(self, written=written, pinned=pinned)

    def on_equal_terms(self) -> "Request":
        """For a comparison of architectures or encoders, of which only some would get the linear probe by default."""
        return replace(self, written={"model.linear_probe": False} | self.written)

    def continuing(self, origin: Origin) -> "Request":
        return replace(self, origin=origin)

    def check_options(self, archs: Iterable[str]) -> None:
        """Refuse an option that none of the study's architectures has, or a value that one of them cannot take."""
        archs = list(archs)
        check_keys(self.pinned, archs)
        # A job file may keep the options of its own architecture when the command line names another.
        check_keys(self.written, [arch_of(self.written), *archs])
        for arch in archs:
            self.job_with({"model.arch": arch})


def for_digest(settings: Settings) -> Settings:
    return {
        key: value
        for key, value in settings.items()
        if key not in LATER_SWITCHES or (value and value != LATER_SWITCHES[key])
    }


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
    # Accept any architecture's options for now. `check_options` is stricter, once the space or plan is read.
    check_keys(written | pinned, [arch_of(written), arch_of(written | pinned), *BUILT_IN])

    tables = {}
    for split in SPLITS:
        value = (written | pinned).get(f"data.{split}")
        if not isinstance(value, str | list | None):
            tables[split], pinned[f"data.{split}"] = value, IN_MEMORY
    written, pinned = _with_data_found(written, pinned, home)
    request = Request(written, pinned, tables, home)
    if request.job.data.train is None:
        raise UserError("There is no training data. Set data.train to a labelled file, such as data.train=reviews.csv.")
    return request


def is_job_file(path: str | os.PathLike[str]) -> bool:
    """Where a data file may stand in its place, JSON is data."""
    return Path(path).suffix.lower() in _JOB_SUFFIXES[:2]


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
    pinned = anchored(pinned, Path(), _DATA_FILES)
    folder = (written | pinned).get("data.folder")
    if folder is not None and os.path.isdir(str(folder)):
        elsewhere = {key: value for key, value in pinned.items() if key in _DATA_FILES and os.path.exists(str(value))}
        return _in_folder(written, Path(folder).absolute()), _in_folder(pinned, Path(folder).absolute()) | elsewhere
    if folder is not None and ("data.folder" in pinned or "data.train" not in pinned):
        raise UserError(f"data.folder: there is no folder '{folder}'. Set data.folder to where the data files are.")
    return anchored(written, home, _DATA_FILES), pinned


def _plain(value: Any) -> Any:
    """Python's paths, tuples, ranges and NumPy values as YAML would give them."""
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value


def anchored(settings: Settings, home: Path, keys: Iterable[str] = _OTHER_FILES) -> Settings:
    """Points each path into `home` if it exists there. Other paths stay relative to the working directory."""
    result = dict(settings)
    for key in keys:
        if isinstance(value := settings.get(key), str):
            value = os.path.expanduser(value)
            path, colon, name = value.rpartition(":") if key in _CODE else (value, "", "")
            found = path and _OTHER_FILES.get(key, os.path.exists)(home / path)
            result[key] = f"{home / path}{colon}{name}" if found else value
    return result


def _in_folder(settings: Settings, folder: Path) -> Settings:
    """Points data files into the folder. A name with no suffix that is not found there may be a split or a hub id."""
    return {
        key: str(folder / value) if key in _DATA_FILES and isinstance(value, str) and Path(value).suffix else value
        for key, value in anchored(settings, folder.absolute(), _DATA_FILES).items()
    }


def portable(settings: Settings) -> Settings:
    """The same settings with absolute paths, so that they hold from any working directory."""
    return anchored(settings, Path.cwd(), [*_DATA_FILES, *_OTHER_FILES])
