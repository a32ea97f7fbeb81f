"""The saved model's folder: msdf.json, model.safetensors, tokenizer.json, and head.py for a user's own head."""

import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from msdf.errors import UserError
from msdf.files import PARTIAL_PREFIX, read_json, replacing, write_json, write_text

FORMAT = 1
CARD, WEIGHTS, TOKENIZER, HEAD = "msdf.json", "model.safetensors", "tokenizer.json", "head.py"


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
    format: int = FORMAT


def save_model(
    folder: Path, card: Card, weights: dict[str, np.ndarray], tokenizer: Tokenizer, head_source: str | None
) -> None:
    """The folder appears whole or not at all."""
    scratch, old = (folder.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}") for _ in range(2))
    try:
        write_json(scratch / CARD, asdict(card))
        write_text(scratch / TOKENIZER, tokenizer.to_str())
        with replacing(scratch / WEIGHTS) as path:
            path.write_bytes(save(weights))
        if head_source is not None:
            write_text(scratch / HEAD, head_source)
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
    finally:
        for leftover in (scratch, old):
            shutil.rmtree(leftover, ignore_errors=True)


def find_model(path: Path) -> Path:
    """The model's folder, given that or its study's."""
    for folder in (path, path / "model"):
        if (folder / CARD).is_file():
            return folder
    if (path / "study.json").is_file():
        raise UserError(f"The study in '{path}' has saved no model yet. Run its command again to finish it.")
    raise UserError(f"'{path}' is not a study's folder, a saved model's folder or an MLflow model URI.")


def read_card(folder: Path) -> Card:
    fields = read_json(folder / CARD)
    if fields["format"] > FORMAT:
        raise UserError(f"'{folder}' has format {fields['format']}, from a newer msdf. Upgrade msdf to load it.")
    return Card(**fields)
