"""A loaded model on texts in memory, whichever runtime computes it. Needs no torch, hub, Ray or MLflow."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from msdf.config.schema import DataConfig
from msdf.data.table import clean_text, string_array
from msdf.errors import UserError
from msdf.marks import PAIR_MARK
from msdf.models import saved
from msdf.models.token_arrays import WHOLE, TokenArrays, has_segments, tokenize
from msdf.tasks.task import load_task

# Texts are sorted and batched within windows of this fixed size, so that a file gives the same numbers to the last
# digit however it was read.
WINDOW = 4096
Texts = Iterable[str] | Iterable[Sequence[str]]  # the second for a model of pairs


def _text(value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if value is None or str(value) in ("nan", "<NA>"):  # how pandas holds an empty cell
        return ""
    raise UserError(f"A text must be a string, not {type(value).__name__}: {str(value)[:40]}")


def _pair(value: Any) -> str:
    if isinstance(value, str) and PAIR_MARK in value:  # from a file
        return value
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
        raise UserError(
            f'This model reads pairs. Give each as two texts, such as ("one", "other"), not {str(value)[:40]}'
        )
    return PAIR_MARK.join(map(_text, value))


def is_table(value: object) -> bool:
    """A DataFrame, a Dataset or an Arrow table."""
    return hasattr(type(value), "columns") or hasattr(type(value), "column_names")


class Model(ABC):
    """Threads may share it: they take turns, a window of texts at a time."""

    threshold: float | None

    def __init__(self, path: Path) -> None:
        self.folder = folder = saved.find_model(path)
        self.card = card = saved.read_card(folder)
        saved.verify(folder, card)
        with saved.reading(folder, saved.TOKENIZER) as file:
            self.tokenizer = Tokenizer.from_file(str(file))
        with saved.reading(folder, saved.CARD):
            self.max_length = int(card.job["train"]["max_length"])
            self.long_texts = card.job["train"].get("long_texts", "start")
            self.task = load_task(card.labels, card.task)
            self.paired = bool(card.job.get("data", {}).get("pair"))
            self.segments = self.paired and has_segments(self.tokenizer, card.encoder_config)
        self.labels = self.task.typed_labels
        self._turn = threading.Lock()  # a pass sets hooks on the model and options on the tokenizer

    @abstractmethod
    def _predict(self, tokens: TokenArrays) -> np.ndarray:
        """[texts, outputs]."""

    def read(self, texts: Texts) -> Iterator[str]:
        """Each text or pair as the tokenizer gets it."""
        if is_table(texts):
            from msdf.serving.files import file_texts

            texts = file_texts(self, texts, DataConfig())[0]
        if isinstance(texts, str | bytes | Mapping):
            raise UserError('Give a list, a column or a table of texts, such as ["one text"] or table["text"].')
        return map(_pair if self.paired else _text, texts)

    def tokens(self, texts: list[str]) -> TokenArrays:
        limit = self.max_length if self.long_texts == "start" else WHOLE
        tokens = tokenize(self.tokenizer, string_array(texts, "A text"), limit, self.paired)
        return replace(tokens, long_texts=self.long_texts)

    def windows(self, texts: Texts) -> Iterator[tuple[list[str], np.ndarray]]:
        """The texts, a window at a time and in order, with their predictions."""
        remaining = self.read(texts)
        while window := list(islice(remaining, WINDOW)):
            with self._turn:
                predicted = self._predict(self.tokens(window))
            yield window, predicted if self.threshold is None else self.task.with_threshold(predicted, self.threshold)

    def predictions(self, texts: Texts) -> np.ndarray:
        """As a study stores and scores them."""
        none = np.empty((0, self.task.outputs + self.task.has_threshold), np.float32)
        return np.concatenate([none, *(part for _, part in self.windows(texts))])

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """[texts, outputs], in the order of `labels`. Except in regression, these are probabilities."""
        return self.predictions(texts)[:, : self.task.outputs]

    def predict(self, texts: Texts) -> list[Any]:
        return next(iter(self.answers(texts).values()))

    def answers(self, texts: Texts) -> dict[str, list[Any]]:
        """By column, such as each text's label and confidence."""
        return self.task.answers(self.predictions(texts))
