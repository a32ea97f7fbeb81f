"""The saved model's folder. docs/prediction.md lists its files."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from safetensors.numpy import save
from tokenizers import Tokenizer

from msdf.errors import UserError, first_line
from msdf.files import partial_name, read_json, replacing, write_json, write_text

FORMAT = 1
CARD, WEIGHTS, TOKENIZER, HEAD, SEEN = "msdf.json", "model.safetensors", "tokenizer.json", "head.py", "seen.npy"
FILES = CARD, WEIGHTS, TOKENIZER, HEAD, SEEN
GRAPH = "model.onnx"  # which an exported folder has in place of the weights


@dataclass(frozen=True)
class Card:
    labels: list[str]
    job: dict[str, Any]
    trial: int
    encoder_config: dict[str, Any]
    encoder_revision: str
    vocabulary_size: int
    text_columns: list[str]
    label_column: str
    label_names: dict[str, str]  # from the labels in the training file to `labels`
    task: dict[str, Any] = field(default_factory=dict)  # from Task.saved
    average: dict[str, Any] | None = None  # `trials` and `validation`, if it is the mean of several
    refit: bool = False  # whether it has also learnt from the validation rows
    tried: dict[str, Any] = field(default_factory=dict)  # the `average` and `refit` that were tried, kept or not
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256, by file
    format: int = FORMAT

    @property
    def is_plain(self) -> bool:
        """Whether its weights are its trial's own."""
        return not (self.average or self.refit)

    @property
    def is_exported(self) -> bool:
        return GRAPH in self.checksums


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_model(
    folder: Path,
    card: Card,
    weights: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    head_source: str | None,
    seen: np.ndarray | None = None,
) -> None:
    """The folder appears whole or not at all. Files that a user added to an earlier one are kept."""
    scratch, old = folder.with_name(partial_name(folder.name)), folder.with_name(f".replaced-{folder.name}")
    if old.exists() and not folder.exists():  # a save was killed between its two renames
        old.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
    try:
        if folder.exists():
            shutil.copytree(folder, scratch, symlinks=True, ignore=lambda place, _: FILES * (Path(place) == folder))
        write_text(scratch / TOKENIZER, tokenizer.to_str())
        with replacing(scratch / WEIGHTS) as path:
            # safetensors takes an array's memory as it lies, which would scramble a transposed one.
            path.write_bytes(save({name: np.asarray(array, order="C") for name, array in weights.items()}))
        checksums = {name: checksum(scratch / name) for name in (TOKENIZER, WEIGHTS)}
        write_json(scratch / CARD, asdict(replace(card, checksums=checksums)))
        if seen is not None:
            np.save(scratch / SEEN, seen)
        if head_source is not None:
            write_text(scratch / HEAD, head_source)
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def model_in(path: Path) -> Path | None:
    """The model's folder, given that, its study's, or that of an MLflow model."""
    folders = (path, path / "model", path / "data" / "model")
    return next((folder for folder in folders if os.path.isfile(folder / CARD)), None)


def whole_card(folder: Path) -> Card | None:
    """None unless the folder holds a model that is as it was saved."""
    try:
        verify(folder, card := read_card(folder))
    except UserError:
        return None
    return card


def find_model(path: Path) -> Path:
    if folder := model_in(path):
        return folder
    if (path / "study.json").is_file():
        raise UserError(f"The study in '{path}' has saved no model yet. Run its command again to finish it.")
    if (path / "labels.json").is_file() and (path / "config.json").is_file():
        raise UserError(f"'{path}' was exported for Transformers' pipeline. Give its study, or an ONNX export.")
    if (path / WEIGHTS).is_file() or (path / "model" / WEIGHTS).is_file():
        raise UserError(f"The model in '{path}' has no {CARD}: it is incomplete, or msdf did not save it.")
    raise UserError(f"'{path}' is not a study's folder, a saved model's folder or an MLflow model URI.")


@contextmanager
def reading(folder: Path, name: str) -> Iterator[Path]:
    """Yields the path of one of the model's files. Any error in the block is reported as damage to that file."""
    try:
        yield folder / name
    except UserError:
        raise
    except Exception as error:  # each format, and each library that is given its values, raises its own kinds
        cause = f"{type(error).__name__}: {first_line(error)}"
        if isinstance(error, ValidationError):
            cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        raise UserError(f"The model in '{folder}' is damaged: {name} cannot be used ({cause}).") from error


def read_card(folder: Path) -> Card:
    with reading(folder, CARD) as path:
        fields = read_json(path)
        if fields["format"] > FORMAT:
            raise UserError(f"'{folder}' has format {fields['format']}, from a newer msdf. Upgrade msdf to load it.")
        return TypeAdapter(Card).validate_python(fields)


def verify(folder: Path, card: Card) -> None:
    """Compare the checksums. A changed byte or another model's tokenizer would load, and give wrong answers."""
    for name in (TOKENIZER, GRAPH if card.is_exported else WEIGHTS):
        with reading(folder, name) as path:
            if name in card.checksums and checksum(path) != card.checksums[name]:
                raise UserError(f"The model in '{folder}' is damaged: {name} is not as it was saved. Copy it again.")
