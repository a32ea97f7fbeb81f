"""A saved model, ready to label texts. Needs no hub, Ray or MLflow."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from tokenizers import Tokenizer

from msdf.config import plugins
from msdf.config.schema import ModelConfig
from msdf.data.cells import clean_text
from msdf.errors import UserError, first_line
from msdf.models.classifier import Classifier, packs_by_default
from msdf.models.encoder import Blueprint
from msdf.models.inference import probabilities
from msdf.models.token_arrays import tokenize
from msdf.serving import saved
from msdf.training.team import best_device

# Texts are sorted and batched within windows of this fixed size, so that a file gives the same numbers to the last
# digit however it was read.
WINDOW = 4096
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if value is None or str(value) in ("nan", "<NA>"):  # how pandas holds an empty cell
        return ""
    raise UserError(f"A text must be a string, not {type(value).__name__}: {str(value)[:40]}")


class Predictor:
    def __init__(self, path: Path, trust_code: bool = False) -> None:
        folder = saved.find_model(path)
        try:
            self.card = card = saved.read_card(folder)
            self.tokenizer = Tokenizer.from_file(str(folder / saved.TOKENIZER))
            weights = load_file(folder / saved.WEIGHTS)
        except UserError:
            raise
        except Exception as error:  # each of the three formats raises its own kind
            raise UserError(f"The model in '{folder}' is damaged or incomplete: {first_line(error)}") from error
        settings = card.job["model"]
        own_head = plugins.is_plugin(settings["arch"])
        if (own_head or settings["trust_remote_code"]) and not trust_code:
            code = f"the head in {folder / saved.HEAD}" if own_head else f"the code of {settings['encoder']}"
            raise UserError(f"This model runs {code}. If you trust it, add --trust-code (in Python, trust_code=True).")
        if own_head:
            # Under another name, so that it never stands in for the user's present version of the file.
            location, _, name = settings["arch"].rpartition(":")
            module = f"{folder / saved.HEAD}" if location.endswith(".py") else f"{location}_saved"
            settings = settings | {"arch": f"{module}:{name}"}
            plugins.carry(settings["arch"], (folder / saved.HEAD).read_text(encoding="utf-8"))
        device = best_device()
        blueprint = Blueprint(card.encoder_config, card.vocabulary_size)
        self.model = Classifier(blueprint, ModelConfig(**settings), len(card.labels), packs_by_default(device))
        self.model.load_state_dict(weights)
        self.model.to(device)
        numbered = all(map(_WHOLE_NUMBER.fullmatch, card.labels))
        self.labels: list[Any] = [int(label) for label in card.labels] if numbered else card.labels

    def windows(self, texts: Iterable[str]) -> Iterator[tuple[list[str], np.ndarray]]:
        """The texts, a window at a time and in order, with their class probabilities."""
        if isinstance(texts, str) or hasattr(texts, "columns"):
            raise UserError('Give a list or a column of texts, such as ["one text"] or table["text"].')
        remaining, max_length = map(_text, texts), self.card.job["train"]["max_length"]
        while window := list(itertools.islice(remaining, WINDOW)):
            yield window, probabilities(self.model, tokenize(self.tokenizer, window, max_length), max_length)[0]

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """[texts, classes], with the classes in the order of `labels`."""
        none = np.empty((0, len(self.labels)), np.float32)
        return np.concatenate([none, *(part for _, part in self.windows(texts))])

    def predict(self, texts: Iterable[str]) -> list[Any]:
        return [self.labels[index] for index in self.predict_proba(texts).argmax(1)]
