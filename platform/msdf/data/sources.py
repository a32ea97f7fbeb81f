"""From the settings to the source of each split: a file's path, or a table in memory."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from msdf.config.schema import DataConfig
from msdf.data import hub
from msdf.data.column_kinds import SPLIT_NAMES
from msdf.data.folders import note_unread, split_files
from msdf.data.in_memory import to_arrow
from msdf.data.readers.arrow_tables import read_arrow
from msdf.data.readers.byte_sources import File, byte_source
from msdf.data.readers.formats import read_file
from msdf.data.readers.habits import NO_HABITS, Habits
from msdf.data.readers.shards import read_shards
from msdf.data.table import Table
from msdf.data.wording import listing
from msdf.errors import UserError, nearest


@dataclass(frozen=True)
class Source:
    name: str
    table: object | None = None
    paths: tuple[Path, ...] = ()  # what it takes from a folder
    files: tuple[File, ...] = ()  # without these or a table, the name is a path

    def open(self, config: DataConfig, trained_names: Collection[str] = (), habits: Habits = NO_HABITS) -> Table:
        if self.table is not None:
            return read_arrow(to_arrow(self.table), self.name)
        split = None if (config.split or "").lower() == "none" else config.split
        expected = [name for name in (*(config.text or ()), config.label, config.group, split, *trained_names) if name]
        if len(self.files) > 1:
            return read_shards(self.name, self.files, lambda file: read_file(file, config, expected, habits))
        return read_file(self.files[0] if self.files else byte_source(self.name), config, expected, habits)


def find_sources(config: DataConfig, tables: Mapping[str, object], notes: list[str]) -> dict[str, Source]:
    """The splits that the user has, by role."""
    if unknown := set(tables) - set(SPLIT_NAMES):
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
    read = [path for source in sources.values() for path in source.paths or [source.name]]
    read += [config.label_names] if isinstance(config.label_names, str) else []
    for given in dict.fromkeys(getattr(config, role) for role in SPLIT_NAMES if tables.get(role) is None):
        if given and (given == config.train or given not in own) and Path(given).is_dir():
            notes += note_unread(Path(given), read)
    return {role: sources[role] for role in SPLIT_NAMES if role in sources}


def find_source(given: str, config: DataConfig, notes: list[str]) -> Source:
    """The rows to predict or evaluate: a file, or a data set's test split."""
    source = _pick(_splits(given, config, None), "test")
    notes += note_unread(Path(given), source.paths) if source.paths else []
    return source


def _named_source(given: str, role: str, own: Mapping[str, Source], config: DataConfig) -> Source:
    if given in own:
        return own[given]
    if len(own) > 1 and given.isidentifier() and not Path(given).exists():
        raise UserError(
            f"data.{role}: no such file or split: {given}. The splits are {listing(own)}.{nearest(given, own)}"
        )
    return _pick(_splits(given, config, f"data.{role}"), role)


def _for_role(splits: Mapping[str, Source], role: str) -> Source | None:
    return next((splits[name] for name in SPLIT_NAMES[role] if name in splits), None)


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
        return _folder_splits(path, config)
    if not _is_hub_id(given):
        hint = _nearest_path(path) or (" A hub id has the form owner/name." if given.isidentifier() else "")
        raise UserError(f"{key + ': no' if key else 'There is no'} such file: {given}.{hint}")
    return {name: Source(f"{given} ({name})", split) for name, split in hub.load_splits(given, config.config).items()}


def _folder_splits(folder: Path, config: DataConfig) -> dict[str, Source]:
    """`datasets` says which files make a split, but its CSV reader loses rows: ours read whatever they can."""
    if hub.is_saved_dataset(folder):
        saved = hub.load_splits(str(folder), None)
        return {name: Source(f"{folder} ({name})", rows, hub.saved_files(rows)) for name, rows in saved.items()}
    if not config.config and (files := split_files(folder)):
        return {name: Source(str(path), paths=(path,)) for name, path in files.items()}
    layout, plain = hub.folder_layout(folder, config.config)
    tables = {} if plain else hub.load_splits(str(folder), config.config)
    return {
        name: Source(f"{folder} ({name})", tables.get(name), paths, hub.unpacked(paths) if plain else ())
        for name, paths in layout.items()
    }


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
