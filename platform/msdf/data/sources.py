"""Where each split's rows are: in a file, in a folder's files, on the hub or in memory."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from msdf.config.schema import DataConfig
from msdf.data.columns import SPLIT_NAMES, name_key
from msdf.data.formats import read_file, read_in_memory
from msdf.data.input_file import InputFile
from msdf.data.layouts import folder_tables
from msdf.data.table import SAMPLE_ROWS, Chunk, ReadOptions, Selection, Table, count, listing
from msdf.errors import UserError, first_line, nearest

_SPLIT = "|".join(name for names in SPLIT_NAMES.values() for name in names)
_SPLIT_FILE = re.compile(
    rf"({_SPLIT})(?:\.(?:csv|tsv|txt|jsonl?|ndjson|parquet|xlsx))?|([^.].*)\.split\.parquet",  # or from save_table
    re.IGNORECASE,
)
_NAMES_A_SPLIT = re.compile(rf"(?<![a-z])({_SPLIT})(?![a-z])", re.IGNORECASE)
_NOT_DATA = re.compile(r"\..*|(readme|licen[cs]e)(\.\w+)?|(state|dataset_(dict|infos?))\.json|.*\.pyc?", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (".txt", ".text", ".md")
_LAYOUT_KEYS = ("name", "version", "description", "data_dir", "data_files")


@dataclass(frozen=True)
class Source:
    """One split. It has files or an in-memory table; with neither, its name is the path to open."""

    name: str
    table: object | None = None
    paths: tuple[Path, ...] = ()  # the files of a folder that it uses, before unpacking
    files: tuple[InputFile, ...] = ()

    def open(self, options: ReadOptions) -> Table:
        if self.table is not None:
            return read_in_memory(self.table, self.name)
        if len(self.files) > 1:
            return _read_shards(self.name, self.files, options)
        return read_file(self.files[0] if self.files else InputFile(self.name), options)


def find_sources(config: DataConfig, tables: Mapping[str, object], notes: list[str]) -> dict[str, Source]:
    """The splits that the user has, by role."""
    if unknown := set(tables) - set(SPLIT_NAMES):
        raise UserError(f"A table must be for train, validation or test, not for {listing(sorted(unknown))}.")
    if tables.get("train") is not None:
        own = _table_splits(tables["train"], "train")
    elif config.train:
        own = _splits(config.train, config, "data.train", notes)
    else:
        raise UserError("There is no data to train on. Set data.train to a file, a folder or a hub id.")
    sources = {"train": _pick(own, "train")}
    for role, given in (("validation", config.validation), ("test", config.test)):
        if tables.get(role) is not None:
            sources[role] = _pick(_table_splits(tables[role], role), role)
        elif given:
            sources[role] = _named_source(given, role, own, config, notes)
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


def find_source(given: object, config: DataConfig, notes: list[str]) -> Source:
    """The rows to predict or evaluate: a file, a table, a data set's test split, or standard input for None."""
    if not isinstance(given, str | os.PathLike | None):
        return _pick(_table_splits(given, "test"), "test")
    path = os.fspath(given or "-")
    source = _pick(_splits(path, config, None, notes), "test")
    notes += note_unread(Path(path), source.paths) if source.paths else []
    return source


def _named_source(given: str, role: str, own: Mapping[str, Source], config: DataConfig, notes: list[str]) -> Source:
    if given in own:
        return own[given]
    if len(own) > 1 and given.isidentifier() and not Path(given).exists():
        raise UserError(
            f"data.{role}: no such file or split: {given}. The splits are {listing(own)}.{nearest(given, own)}"
        )
    return _pick(_splits(given, config, f"data.{role}", notes), role)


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


def _splits(given: str, config: DataConfig, key: str | None, notes: list[str]) -> dict[str, Source]:
    path = Path(given)
    if given == "-" or (path.exists() and not path.is_dir()):
        return {"": Source(given)}
    if path.is_dir():
        return _folder_splits(path, config, notes)
    if not _is_hub_id(given):
        hint = _nearest_path(path) or (" A hub id has the form owner/name." if given.isidentifier() else "")
        raise UserError(f"{key + ': no' if key else 'There is no'} such file: {given}.{hint}")
    return {
        name: Source(f"{given} ({name})", split) for name, split in _load_with_datasets(given, config.config).items()
    }


def _is_hub_id(given: str) -> bool:
    """Whether it has the form owner/name and is not a mistyped path."""
    path = Path(given)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) or re.fullmatch(r"\.[A-Za-z]\w{0,6}", path.suffix):
        return False
    return not path.parent.exists() and not _nearest_path(path)


def _nearest_path(path: Path) -> str:
    """A sentence that suggests a similar path that exists, or "" if there is none."""
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not (found / part).exists():
            names = [entry.name for entry in found.glob("*")]
            if not (close := difflib.get_close_matches(part, names, n=1, cutoff=0.6)):
                return ""
            part = close[0]
        found /= part
    return f" Did you mean '{found}'?"


# Folders


def _folder_splits(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, Source]:
    if _is_saved_dataset(folder):
        return {
            name: Source(f"{folder} ({name})", rows, tuple(Path(file["filename"]) for file in rows.cache_files))
            for name, rows in _load_with_datasets(str(folder), None).items()
        }
    if not config.config and (files := _split_files(folder)):
        return {name: Source(str(path), paths=(path,)) for name, path in files.items()}
    if pieces := folder_tables(folder, config, notes):
        return {name: Source(f"{folder} ({name})", *piece) for name, piece in pieces.items()}
    # `datasets` finds each split's files. Its CSV reader loses rows, so our readers take the files that they can.
    layout, plain = _folder_layout(folder, config.config)
    tables = {} if plain else _load_with_datasets(str(folder), config.config)
    return {
        name: Source(f"{folder} ({name})", tables.get(name), paths, _unpacked(paths) if plain else ())
        for name, paths in layout.items()
    }


def _split_files(folder: Path) -> dict[str, Path]:
    """The files that are named exactly after a split, such as train.csv."""
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (match := _SPLIT_FILE.fullmatch(path.name)):
            split = match[2] or match[1].lower()
            if split in files:
                raise UserError(f"Both {files[split]} and {path} could be the {split} split. Name the files to use.")
            files[split] = path
    return files


def document_files(folder: Path) -> list[Path]:
    """The text files of a folder of documents: one that holds mostly text files, not named after splits."""
    files = _data_files(folder)
    documents = [path for path in files if path.suffix.lower() in _DOCUMENT_SUFFIXES]
    splits = sum(_NAMES_A_SPLIT.search(path.stem) is not None for path in documents)
    return documents if len(documents) > len(files) / 2 and splits <= len(documents) / 2 else []


def note_unread(folder: Path, read: Iterable[str | Path]) -> list[str]:
    used = set(map(os.path.realpath, read))
    unread = [path.relative_to(folder) for path in _data_files(folder) if os.path.realpath(path) not in used]
    names = [str(path) for path in sorted(unread, key=lambda path: len(path.parts))]
    return [f"Did not read {count(len(names), 'file')} in {folder}: {listing(names, 20, 120)}."] if names else []


def _data_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name)]
    return sorted(files)


def _read_shards(name: str, files: Sequence[InputFile], options: ReadOptions) -> Table:
    """Join the files of one split."""
    tables = (table for file in files if any((table := read_file(file, options)).sample))
    opened: list[Table] = []
    for table in tables:  # open only as many as the sample needs
        opened.append(table)
        if sum(len(each.sample[0]) for each in opened) >= SAMPLE_ROWS:
            break
    if not opened:
        return read_file(files[0], options)
    first = opened[0]
    notes = [f"Read {len(files):,} files as {name}: {listing(Path(file.name).name for file in files)}.", *first.notes]

    def chunks(selection: Selection) -> Iterator[Chunk]:
        reported = len(first.notes)
        for table in chain(opened, tables):
            places = {at: place for at in selection.positions if (place := _position_in(first, at, table)) is not None}
            if len(places) < len(selection.positions):
                raise UserError(
                    f"{first.name} and {table.name} would be one split, but their columns differ: "
                    f"{listing(first.columns)} against {listing(table.columns)}. Make them alike, or name one file."
                )
            text = tuple(places[at] for at in selection.text)
            for chunk in table.chunks(Selection(text, others=tuple(places.values()))):
                yield {at: chunk[place] for at, place in places.items()}
            notes.extend(table.notes[reported:])
            reported = 0

    sample: list[list[str]] = [[] for _ in first.columns]
    for table in opened:
        for position, cells in enumerate(sample):
            if (place := _position_in(first, position, table)) is not None:
                cells += table.sample[place]
    return replace(first, name=name, sample=[cells[:SAMPLE_ROWS] for cells in sample], chunks=chunks, notes=notes)


def _position_in(first: Table, position: int, table: Table) -> int | None:
    """The position in `table` of the first file's column at `position`."""
    if table.columns == first.columns or not (first.has_header and table.has_header):
        return position if len(table.columns) == len(first.columns) else None
    keys, key = [name_key(name) for name in table.columns], name_key(first.columns[position])
    return keys.index(key) if key in keys else None


# The `datasets` library: hub ids, and folders in its layouts


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def _load_with_datasets(source: str, config: str | None) -> dict[str, Any]:
    """Datasets by the name of their split."""
    import datasets

    with _as_user_error(source):
        if _is_saved_dataset(Path(source)):
            loaded = datasets.load_from_disk(source)
        else:
            # Its CSV reader would turn the texts null, NA and None into missing values.
            is_csv = datasets.load_dataset_builder(source, config).name == "csv"
            loaded = datasets.load_dataset(source, config, **({"na_filter": False} if is_csv else {}))
    return {str(name): split for name, split in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def _folder_layout(folder: Path, config: str | None) -> tuple[dict[str, tuple[Path, ...]], bool]:
    """Each split's files, and whether they are plain text files with no reading options in a data set card."""
    import datasets

    with _as_user_error(str(folder)):
        builder = datasets.load_dataset_builder(str(folder), config)
    usual = vars(type(builder.config)())
    options = {key: value for key, value in vars(builder.config).items() if value != usual.get(key)}
    has_options = any(key not in _LAYOUT_KEYS and (key, value) != ("sep", "\t") for key, value in options.items())
    files = {str(split): tuple(map(Path, paths)) for split, paths in builder.config.data_files.items()}
    local = all(path.is_file() for paths in files.values() for path in paths)
    return files, local and builder.name in ("csv", "json", "text") and not has_options and not builder.info.features


def _unpacked(paths: Sequence[Path]) -> tuple[InputFile, ...]:
    """The files, with each archive replaced by its contents."""
    import datasets

    afresh = datasets.DownloadConfig(force_extract=True, disable_tqdm=True)  # its cache misses changed archives
    manager, files = datasets.DownloadManager(download_config=afresh), []
    for path in paths:
        with _as_user_error(str(path.parent)):
            target = Path(manager.extract(str(path)))
        if target.is_dir():
            files += [InputFile(Path(inner), path / Path(inner).name) for inner in manager.iter_files(str(target))]
        else:
            files.append(InputFile(target, path if target.samefile(path) else path / path.stem))
    return tuple(files)


@contextmanager
def _as_user_error(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library, the hub client and the network each have errors of their own
        cause = " ".join(str(error).split())[:400] or first_line(error)
        if Path(source).is_dir():
            raise UserError(
                f"Cannot read the folder {source} as a data set ({cause}). Name a file in it, or check data.config."
            ) from error
        raise UserError(
            f"{source}: no such file, and the hub did not give a data set of that name ({cause}). "
            "Check the name, data.config, the network, and `hf auth login` for a private set."
        ) from error
