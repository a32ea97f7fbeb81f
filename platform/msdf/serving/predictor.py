"""A saved model, ready to label texts. Needs no hub, Ray or MLflow."""

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from msdf.config import plugins
from msdf.config.schema import ModelConfig
from msdf.data.cells import clean_text, string_array
from msdf.errors import UserError
from msdf.models.blueprint import Blueprint
from msdf.models.classifier import Classifier
from msdf.models.inference import probabilities
from msdf.models.token_arrays import tokenize
from msdf.serving import saved
from msdf.training.distributed import best_device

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


def _choice(folder: Path, card: saved.Card, trust_code: bool) -> ModelConfig:
    settings = card.job["model"]
    own_head = plugins.is_plugin(settings["arch"])
    if (own_head or settings["trust_remote_code"]) and not trust_code:
        code = f"the head in {folder / saved.HEAD}" if own_head else f"the code of {settings['encoder']}"
        raise UserError(f"This model runs {code}. If you trust it, add --trust-code (in Python, trust_code=True).")
    if own_head:  # the folder's copy, never the user's present version of the file
        settings = settings | {"arch": f"{folder / saved.HEAD}:{settings['arch'].rpartition(':')[2]}"}
    return ModelConfig(**settings)


class Predictor:
    """Threads may share one: they take turns, a window at a time."""

    def __init__(self, path: Path, trust_code: bool = False, cpu_only: bool = False) -> None:
        folder, device = saved.find_model(path), torch.device("cpu") if cpu_only else best_device()
        self.after_batch: Callable[[], None] = lambda: None  # may raise, to give a long pass up
        self.card = card = saved.read_card(folder)
        saved.verify(folder, card)
        # Building a model seeds torch, and the caller's random numbers must go on as they were.
        with saved.reading(folder, saved.CARD), torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.max_length = int(card.job["train"]["max_length"])
            choice = _choice(folder, card, trust_code)
            blueprint = Blueprint(card.encoder_config, card.vocabulary_size, revision=card.encoder_revision)
            self.model = Classifier(blueprint, choice, len(card.labels), packed=device.type == "cpu")
        with saved.reading(folder, saved.TOKENIZER) as file:
            self.tokenizer = Tokenizer.from_file(str(file))
        with saved.reading(folder, saved.WEIGHTS) as file:
            self.model.load_state_dict(load_file(file))
        self.model.to(device).eval()
        self._turn = threading.Lock()  # a pass sets hooks on the model and options on the tokenizer
        numbered = all(map(_WHOLE_NUMBER.fullmatch, card.labels))
        self.labels: list[Any] = [int(label) for label in card.labels] if numbered else card.labels

    def windows(self, texts: Iterable[str]) -> Iterator[tuple[list[str], np.ndarray]]:
        """The texts, a window at a time and in order, with their class probabilities."""
        if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
            raise UserError('Give a list or a column of texts, such as ["one text"] or table["text"].')
        remaining = map(_text, texts)
        while window := list(itertools.islice(remaining, WINDOW)):
            with self._turn:
                tokens = tokenize(self.tokenizer, string_array(window, "A text"), self.max_length)
                chances = probabilities(self.model, tokens, self.max_length, after_batch=self.after_batch)[0]
            yield window, chances

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """[texts, classes], with the classes in the order of `labels`."""
        none = np.empty((0, len(self.labels)), np.float32)
        return np.concatenate([none, *(part for _, part in self.windows(texts))])

    def predict(self, texts: Iterable[str]) -> list[Any]:
        return [self.labels[index] for index in self.predict_proba(texts).argmax(1)]
