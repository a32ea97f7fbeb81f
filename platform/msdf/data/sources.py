"""From the settings to the source of each split: a file's path, or a table in memory."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from msdf.config.schema import DataConfig
from msdf.data import hub
from msdf.data.in_memory import to_arrow
from msdf.data.readers.arrow_tables import read_arrow
from msdf.data.readers.formats import read_file
from msdf.data.readers.habits import NO_HABITS, Habits
from msdf.data.table import Table
from msdf.data.wording import listing
from msdf.errors import UserError, nearest

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_FILE = re.compile(
    rf"({'|'.join(name for names in _SPLIT_NAMES.values() for name in names)})"
    r"(?:\.(?:csv|tsv|txt|jsonl?|ndjson|parquet|xlsx))?|([^.].*)\.split\.parquet",  # the second is save_table's
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    name: str
    table: object | None = None  # without one, the name is a path

    def open(self, config: DataConfig, trained_names: Collection[str] = (), habits: Habits = NO_HABITS) -> Table:
        if self.table is not None:
            return read_arrow(to_arrow(self.table), self.name)
        expected = [name for name in (*(config.text or ()), config.label, config.group, *trained_names) if name]
        return read_file(self.name, config, expected, habits)


def find_sources(config: DataConfig, tables: Mapping[str, object]) -> dict[str, Source]:
    """The splits that the user has, by role."""
    if unknown := set(tables) - set(_SPLIT_NAMES):
        raise UserError(f"A table must be for train, validation or test, not for {listing(sorted(unknown))}.")
    if tables.get("train") is not None:
        own = _table_splits(tables["train"], "train")
    elif config.train:
        own = _splits(config.train, config, "data.train")
    else:
        raise UserError("There is no data to train on. Set data.train to a file, a folder or a hub id.")
    sources = {"train": _pick(own, "train")}
    for role, given in (("validation", config.validation), ("test", config.test)):
        if tables.get(role) is not None:
            sources[role] = _pick(_table_splits(tables[role], role), role)
        elif given:
            sources[role] = _named_source(given, role, own, config)
    for role in ("validation", "test") if config.test_share else ("validation",):
        found = _for_role(own, role)
        if role not in sources and found and not any(found is taken for taken in sources.values()):
            sources[role] = found
    return {role: sources[role] for role in _SPLIT_NAMES if role in sources}


def find_source(given: str, config: DataConfig) -> Source:
    """The rows to predict or evaluate: a file, or a data set's test split."""
    return _pick(_splits(given, config, None), "test")


def _named_source(given: str, role: str, own: Mapping[str, Source], config: DataConfig) -> Source:
    if given in own:
        return own[given]
    if len(own) > 1 and given.isidentifier() and not Path(given).exists():
        raise UserError(
            f"data.{role}: no such file or split: {given}. The splits are {listing(own)}.{nearest(given, own)}"
        )
    return _pick(_splits(given, config, f"data.{role}"), role)


def _for_role(splits: Mapping[str, Source], role: str) -> Source | None:
    return next((splits[name] for name in _SPLIT_NAMES[role] if name in splits), None)


def _pick(splits: Mapping[str, Source], role: str) -> Source:
    if len(splits) == 1:
        return next(iter(splits.values()))
    if found := _for_role(splits, role):
        return found
    raise UserError(f"The data set has no {role} split, only {listing(splits)}. Give the one to use by itself.")


def _table_splits(table: object, role: str) -> dict[str, Source]:
    if isinstance(table, Mapping):
        if any(isinstance(split, list | tuple) for split in table.values()):
            raise UserError(f"A dict given as data.{role} must hold a table for each split. Make columns a DataFrame.")
        return {str(name): Source(f"the {name} table", split) for name, split in table.items()}
    return {role: Source(f"the {role} table", table)}


def _splits(given: str, config: DataConfig, key: str | None) -> dict[str, Source]:
    path = Path(given)
    if given == "-" or (path.exists() and not path.is_dir()):
        return {"": Source(given)}
    if path.is_dir():
        if not config.config and not hub.is_saved_dataset(path) and (files := _split_files(path)):
            return files
    elif not _is_hub_id(given):
        hint = _nearest_path(path) or (" A hub id has the form owner/name." if given.isidentifier() else "")
        raise UserError(f"{key + ': no' if key else 'There is no'} such file: {given}.{hint}")
    return {name: Source(f"{given} ({name})", split) for name, split in hub.load_splits(given, config.config).items()}


def _split_files(folder: Path) -> dict[str, Source]:
    """Files named after splits. They go through our own readers, which keep every text as it is."""
    files: dict[str, Source] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (match := _SPLIT_FILE.fullmatch(path.name)):
            split = match[2] or match[1].lower()
            if split in files:
                raise UserError(
                    f"Both {files[split].name} and {path} could be the {split} split. Name the files to use."
                )
            files[split] = Source(str(path))
    return files


def _is_hub_id(given: str) -> bool:
    """owner/name, unless it could as well be a slip in a path."""
    path = Path(given)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) or re.fullmatch(r"\.[A-Za-z]\w{0,6}", path.suffix):
        return False
    return not path.parent.exists() and not _nearest_path(path)


def _nearest_path(path: Path) -> str:
    """A sentence that names the existing path whose parts are each closest to this one's."""
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not (found / part).exists():
            names = [entry.name for entry in found.glob("*")]
            if not (close := difflib.get_close_matches(part, names, n=1, cutoff=0.6)):
                return ""
            part = close[0]
        found /= part
    return f" Did you mean '{found}'?"
