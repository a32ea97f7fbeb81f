"""The files in a folder: those of each split, those that are documents, and those that go unread."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from msdf.data.column_kinds import SPLIT_NAMES
from msdf.data.wording import count, listing
from msdf.errors import UserError

_SPLIT = "|".join(name for names in SPLIT_NAMES.values() for name in names)
_SPLIT_FILE = re.compile(
    rf"({_SPLIT})(?:\.(?:csv|tsv|txt|jsonl?|ndjson|parquet|xlsx))?|([^.].*)\.split\.parquet",  # the last: save_table's
    re.IGNORECASE,
)
_NAMES_A_SPLIT = re.compile(rf"(?<![a-z])({_SPLIT})(?![a-z])", re.IGNORECASE)
_NO_DATA = re.compile(r"\..*|(readme|licen[cs]e)(\.\w+)?|(state|dataset_(dict|infos?))\.json|.*\.pyc?", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (".txt", ".text", ".md")


def split_files(folder: Path) -> dict[str, Path]:
    """The files whose whole name is a split's."""
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (match := _SPLIT_FILE.fullmatch(path.name)):
            split = match[2] or match[1].lower()
            if split in files:
                raise UserError(f"Both {files[split]} and {path} could be the {split} split. Name the files to use.")
            files[split] = path
    return files


def document_files(folder: Path) -> list[Path]:
    """The text files of a folder that holds mostly those, unless they are named after splits."""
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
        files += [Path(parent, name) for name in names if not _NO_DATA.fullmatch(name)]
    return sorted(files)
