"""A saved model at work: on texts in memory, and on the user's files. Needs no hub, Ray or MLflow.

The file readers are imported where they are used, because a model served by MLflow lacks their libraries.
"""

import csv
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from msdf.analysis.wording import as_text
from msdf.config import plugins
from msdf.config.schema import DataConfig, ModelConfig
from msdf.data.table import ReadOptions, clean_text, string_array
from msdf.environment import gpu_preview
from msdf.errors import UserError
from msdf.models.classifier import Classifier, map_rows
from msdf.models.precision import compute_type, computing_in
from msdf.models.pretrained import EncoderSpec
from msdf.models.token_arrays import WHOLE, has_segments, tokenize, tokenize_pairs
from msdf.pairs import PAIR_MARK, SHOWN_MARK
from msdf.serving import saved
from msdf.tasks.task import load_task
from msdf.training.distributed import best_device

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
    """A loaded model. Threads may share it: they take turns, a window of texts at a time."""

    def __init__(self, path: Path, trust_code: bool = False, cpu_only: bool = False) -> None:
        folder, device = saved.find_model(path), torch.device("cpu") if cpu_only else best_device()
        self.after_batch: Callable[[], None] = lambda: None  # may raise to cancel a long prediction
        self.card = card = saved.read_card(folder)
        saved.verify(folder, card)
        with saved.reading(folder, saved.TOKENIZER) as file:
            self.tokenizer = Tokenizer.from_file(str(file))
        # Building a model seeds torch, and the caller's random numbers must go on as they were.
        with saved.reading(folder, saved.CARD), torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.max_length = int(card.job["train"]["max_length"])
            self.long_texts = card.job["train"].get("long_texts", "start")
            self.task = load_task(card.labels, card.task)
            choice = _choice(folder, card, trust_code)
            encoder_spec = EncoderSpec(card.encoder_config, card.vocabulary_size, revision=card.encoder_revision)
            self.paired = bool(card.job.get("data", {}).get("pair"))
            encoder_spec = replace(
                encoder_spec, segments=self.paired and has_segments(self.tokenizer, card.encoder_config)
            )
            packed = device.type == "cpu" or gpu_preview()
            self.model = Classifier(
                encoder_spec, choice, self.task.outputs, packed, has_threshold=self.task.has_threshold
            )
            self.model.in_chunks = self.long_texts == "chunks"
            # A CPU is quickest in float32. A GPU computes as in training, but may lack that card's bf16.
            precision = card.job["train"].get("precision", "auto").replace("bf16", "auto")
            self._dtype = compute_type(precision if device.type == "cuda" and gpu_preview() else "float32", device)
        with saved.reading(folder, saved.WEIGHTS) as file:
            self.model.load_state_dict(load_file(file))
        self.model.to(device).eval()
        self._turn = threading.Lock()  # a pass sets hooks on the model and options on the tokenizer
        self.labels = self.task.typed_labels
        self.threshold = None if self.model.threshold is None else self.model.threshold.item()

    def windows(self, texts: Texts) -> Iterator[tuple[list[str], np.ndarray]]:
        """The texts, a window at a time and in order, with their predictions."""
        if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
            raise UserError('Give a list or a column of texts, such as ["one text"] or table["text"].')
        remaining = map(_pair if self.paired else _text, texts)
        while window := list(islice(remaining, WINDOW)):
            model = self.model
            with self._turn, computing_in(self._dtype, model.device):
                read, limit = (
                    tokenize_pairs if self.paired else tokenize,
                    self.max_length if self.long_texts == "start" else WHOLE,
                )
                tokens = replace(
                    read(self.tokenizer, string_array(window, "A text"), limit), long_texts=self.long_texts
                )
                logits = map_rows(model, model, model.classes, tokens, self.max_length, after_batch=self.after_batch)
                model.head.signals()  # which a head gathers until it is asked
            predicted = self.task.predictions(logits.cpu()).numpy()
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


def strings(texts: pa.Array) -> Iterable[str]:
    return chain.from_iterable(texts[start : start + WINDOW].to_pylist() for start in range(0, len(texts), WINDOW))


def _note(text: str) -> None:
    from msdf.terminal.screen import printable

    print(f"Note: {printable(text)}", file=sys.stderr)


def _read_options(card: saved.Card, config: DataConfig) -> ReadOptions:
    if config.pair and not card.job["data"].get("pair"):
        raise UserError("data.pair: this model was not trained on pairs.")
    reading = {
        key: card.job["data"].get(key) for key in ("separator", "quoting", "encoding", "header", "sheet", "pair")
    }
    return ReadOptions(
        config, card.text_columns, labels={*card.labels, *card.label_names}, trained=DataConfig(**reading)
    )


def file_texts(model: Predictor, source: str | None, config: DataConfig) -> tuple[Iterable[str], list[str]]:
    """The texts to predict and, for a folder of documents, the name of each one's file."""
    from msdf.data.rows import stream_documents, stream_texts
    from msdf.data.sources import document_files

    folder, options = Path(source or "-"), _read_options(model.card, config)
    as_rows = config.separator or config.text or config.config
    if folder.is_dir() and not as_rows and (files := document_files(folder)):
        names = [os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace") for path in files]
        return stream_documents(folder, files, options, _note), names
    return chain.from_iterable(stream_texts(source, options, _note)), []


def write_predictions(
    model: Predictor,
    texts: Iterable[str],
    output: TextIO,
    probabilities: bool = False,
    with_text: bool = False,
    files: Sequence[str] = (),
) -> None:
    task, writer = model.task, csv.writer(output, lineterminator="\n")
    windows, names = model.windows(texts), iter(files)
    first = next(windows, None)  # so that a file that cannot be read gives an error and no header
    header = [*task.answer_types, *(f"p_{label}" for label in task.labels * probabilities)]
    writer.writerow(header + ["file"] * bool(files) + ["text"] * with_text)
    for window, predictions in chain([first] if first else [], windows):
        columns = [
            *task.answers(predictions).values(),
            *(predictions.T[: task.outputs].tolist() if probabilities else []),
        ]
        columns += [list(islice(names, len(window)))] if files else []
        columns += [[text.replace(PAIR_MARK, SHOWN_MARK) for text in window]] if with_text else []
        writer.writerows(zip(*(map(_cell, column) for column in columns), strict=True))
        output.flush()


def _cell(value: Any) -> str:
    # Nine digits give a float32 back exactly.
    return f"{value:.9g}" if isinstance(value, float) else as_text(answer_text(value))


def answer_text(value: Any) -> str:
    """Several labels are a JSON list."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)


def evaluate_file(model: Predictor, source: str | None, config: DataConfig) -> dict[str, Any]:
    from msdf.data.corpus import load_labelled

    card = model.card
    options = replace(_read_options(card, config), label_column=card.label_column)
    split, task, report = load_labelled(source, options, model.task, card.label_names)
    assert split.labels is not None
    predictions = model.predictions(strings(split.texts))
    scores = task.evaluate(split.labels, predictions, card.job["search"]["metric"])
    return {"rows": len(split), **scores, "data": asdict(report)}
