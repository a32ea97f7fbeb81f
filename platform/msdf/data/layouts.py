"""Folders that hold a table in pieces: a folder for each class, or texts and labels in two files."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from msdf.config.schema import DataConfig
from msdf.data.columns import split_role
from msdf.data.formats import with_class_names
from msdf.data.input_file import InputFile, TextFile
from msdf.data.table import string_array
from msdf.errors import UserError

Piece = tuple[pa.Table, tuple[Path, ...]]  # a split's rows, and the files that they came from

_HALF = re.compile(r"([a-z]+)[._-](texts?|sentences|labels?)(\.txt)?", re.IGNORECASE)
_DOCUMENT = re.compile(r"[^.].*\.(txt|text|md)|\d+", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(\d+)\s+(\S.*)")
_UNLABELLED = ("unsup", "unlabeled", "unlabelled")


def folder_tables(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, Piece]:
    """By split. Empty if the folder has neither layout."""
    return _in_two_files(folder, config, notes) or _in_class_folders(folder, config, notes)


def _table(texts: list[str], labels: list[str], name: Path) -> pa.Table:
    return pa.table({"text": string_array(texts, str(name)), "label": string_array(labels, str(name))})


def _lines(path: Path, config: DataConfig, notes: list[str]) -> list[str]:
    notes += (text := TextFile(InputFile(path), config.encoding)).notes
    lines = [line.strip() for line in text.lines()]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _in_two_files(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, Piece]:
    halves: dict[str, dict[bool, Path]] = {}
    for path in sorted(folder.iterdir()):
        if (match := _HALF.fullmatch(path.name)) and split_role(match[1]):
            halves.setdefault(match[1].lower(), {})[match[2].lower().startswith("label")] = path
    if not any(len(files) == 2 for files in halves.values()):
        return {}
    mapping = folder / "mapping.txt"
    numbered = [_NUMBERED_NAME.fullmatch(line) for line in _lines(mapping, config, notes)] if mapping.is_file() else []
    names = [match[2] for number, match in enumerate(numbered) if match and int(match[1]) == number]
    names = names * (len(names) == len(numbered))
    pieces = {}
    for split, files in ((split, files) for split, files in halves.items() if False in files):
        texts = _lines(files[False], config, notes)
        labels = _lines(files[True], config, notes) if True in files else [""] * len(texts)
        if len(texts) != len(labels):
            raise UserError(
                f"{files[False]} has {len(texts):,} lines and {files[True]} has {len(labels):,}, so they cannot be "
                "matched line by line. Look for a line break inside a text, or a missing label."
            )
        table = with_class_names(_table(texts, labels, folder), {"label": names} if names else {})
        pieces[split] = table, (*files.values(), *[mapping] * bool(names))
    return pieces


def _subfolders(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith((".", "__")))


def _in_class_folders(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, Piece]:
    if config.separator or config.config:
        return {}
    pieces, splits = {}, {path.name.lower(): path for path in _subfolders(folder) if split_role(path.name)}
    for split, place in (splits or {"train": folder}).items():
        classes = (path for path in _subfolders(place) if path.name.lower() not in _UNLABELLED)
        files = [
            path
            for each in classes
            for path in sorted(each.iterdir())
            if path.is_file() and _DOCUMENT.fullmatch(path.name)
        ]
        labels = [path.parent.name for path in files]
        if split_role(split) == "train" and (not 1 < len(set(labels)) < len(files) or _is_table(files[0], config)):
            return {}
        if files:
            readers = [TextFile(InputFile(path), config.encoding) for path in files]
            notes += [note for reader in readers for note in reader.notes][:3]
            pieces[split] = _table([reader.document() for reader in readers], labels, place), tuple(files)
    if pieces:
        notes.append(f"Read each file in {folder} as one text, with its folder's name as the label.")
    return pieces


def _is_table(path: Path, config: DataConfig) -> bool:
    """As when a table's shards lie in a folder for each year."""
    lines = list(filter(None, _lines(path, config, [])))
    return len(lines) > 2 and (all("\t" in line for line in lines) or bool(re.fullmatch(r"\w+([,;|]\w+)+", lines[0])))
