"""The corpus, and each encoder's view of it. Data is read once, and tokenized once for each encoder."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from msdf.config.request import Origin
from msdf.config.schema import DEFAULT_ENCODER, ModelConfig
from msdf.data.corpus import Corpus
from msdf.data.duplicates import text_digests
from msdf.errors import UserError
from msdf.models import saved
from msdf.models.pretrained import Pretrained, load_weights, open_encoder, saved_part
from msdf.models.token_arrays import WHOLE, TokenArrays, has_segments, tokenize, whole_lengths
from msdf.search.lineage import seen_by
from msdf.tasks.task import task_class
from msdf.training.inputs import EarlierHead, Inputs

_QUANTILES = {"median": 0.5, "p95": 0.95, "max": 1}

# Unknown tokens measured on news, reviews and messages: up to 2% with a vocabulary of the texts' language,
# 10 to 16% with a Chinese one on English, 64 to 67% with an English one on Chinese.
_NOTE_SHARE = 0.05
_REFUSAL_SHARE = 0.30

_MARKERS_PER_TEXT = 2  # the opening and closing tokens, which would hide the unknowns of short texts


@dataclass
class EncoderView:
    """The corpus as one encoder's tokens."""

    encoder: Pretrained
    corpus: Corpus
    tokens: dict[str, TokenArrays]
    notes: list[str]
    is_whole: bool = False  # otherwise `tokens` has only as much of each text as the encoder can take

    def read_whole(self) -> None:
        """Call it while planning, before anything has asked which tokens are in use."""
        if not self.is_whole:
            self.tokens, self.is_whole = _tokenized(self.corpus, self.encoder, WHOLE), True

    @cached_property
    def sorted_lengths(self) -> np.ndarray:
        return np.sort(self.tokens["train"].lengths).clip(max=self.encoder.max_length)

    def length_covering(self, share: float) -> int:
        """The least max_length that leaves this share of the training texts whole."""
        return max(int(self.sorted_lengths[int(np.ceil(share * len(self.sorted_lengths))) - 1]), 3)

    def describe_lengths(self, max_length: int) -> dict[str, Any]:
        """Quantiles of the training texts' uncut lengths, and the share that `max_length` cuts."""
        lengths, estimated = whole_lengths(self.encoder.tokenizer, self.corpus.train.texts, self.tokens["train"])
        order = np.argsort(lengths, kind="stable")
        rows = {name: order[math.ceil(share * len(order)) - 1] for name, share in _QUANTILES.items()}
        return {name: int(lengths[row]) for name, row in rows.items()} | {
            "estimated": [name for name, row in rows.items() if estimated[row]],
            "max_length": max_length,
            "cut": float((lengths > max_length).mean()),
        }

    @cached_property
    def weights(self) -> tuple[dict[str, np.ndarray], str]:
        return load_weights(self.encoder)

    @cached_property
    def tokens_in_use(self) -> np.ndarray:
        used = np.zeros(self.encoder.tokenizer.get_vocab_size(), bool)
        for tokens in self.tokens.values():
            used[tokens.ids] = True
        return np.flatnonzero(used)

    def inputs(self) -> Inputs:
        weights, embeddings = self.weights
        weights = weights | {embeddings: weights[embeddings][self.tokens_in_use]}
        segments = self.corpus.paired and has_segments(self.encoder.tokenizer, self.encoder.spec.config)
        encoder_spec = replace(self.encoder.spec, weights=weights, tokens_in_use=self.tokens_in_use, segments=segments)
        splits = {"train": self.corpus.train, "validation": self.corpus.validation}
        labels = {name: split.labels for name, split in splits.items() if split.labels is not None}
        return Inputs(encoder_spec, self.corpus.task, self.tokens, labels, self.corpus.folds, self._earlier_head())

    def _earlier_head(self) -> EarlierHead | None:
        if not (folder := self.encoder.saved_in):
            return None
        card, task = saved.read_card(folder), self.corpus.task
        labels = card.labels if task_class(card.task.get("name")).problem_type == task.problem_type else []
        outputs = np.array([labels.index(label) if label in labels else -1 for label in task.labels])
        return EarlierHead(card.job["model"]["arch"], saved_part(folder, "head."), outputs)

    def embeddings(self, from_scratch: bool) -> str:
        """The key of the word embeddings, of which a trial holds only the rows of `tokens_in_use`."""
        return "encoder.embeddings.weight" if from_scratch else f"encoder.model.{self.weights[1]}"


class TokenizedData:
    """Opens each encoder, and tokenizes the corpus for it, when it is first asked for."""

    def __init__(self, corpus: Corpus, origin: Origin) -> None:
        self.corpus, self.origin = corpus, origin
        self.encoders: dict[str, EncoderView] = {}

    def of(self, choice: ModelConfig) -> EncoderView:
        if choice.source not in self.encoders:
            encoder = open_encoder(choice, self.origin.commit_of(choice.source))
            if encoder.saved_in:
                _refuse_seen_rows(self.corpus, encoder.saved_in)
            tokens = _tokenized(self.corpus, encoder, encoder.max_length)
            notes = check_tokenizer(tokens["train"], encoder.unknown_id, choice.encoder)
            self.encoders[choice.source] = EncoderView(encoder, self.corpus, tokens, notes)
        return self.encoders[choice.source]


def _tokenized(corpus: Corpus, encoder: Pretrained, max_length: int) -> dict[str, TokenArrays]:
    tokens: dict[str, TokenArrays] = {}
    for name, split in corpus.splits.items():
        if tokens and split is corpus.train:  # as validation is, with folds
            tokens[name] = tokens["train"]
        else:
            tokens[name] = tokenize(encoder.tokenizer, split.texts, max_length, corpus.paired)
    return tokens


def _refuse_seen_rows(corpus: Corpus, model: Path) -> None:
    """The splits allow for the job's own encoder, but not for one that only a variant or a space names."""
    seen = seen_by(model)
    for name, split in corpus.splits.items():
        if name != "train" and split.labels is not None and (rows := np.isin(text_digests(split.texts), seen).sum()):
            advice = "Name it as the job's own model.encoder" if corpus.folds is None else "Leave data.folds out"
            raise UserError(f"The model in '{model}' has trained on {rows:,} of the {name} rows. {advice}.")


def check_tokenizer(tokens: TokenArrays, unknown_id: int | None, encoder: str) -> list[str]:
    """Refuse an encoder that cannot read much of the text; return a note if it cannot read some."""
    if unknown_id is None:
        return []
    unknown = int(np.count_nonzero(tokens.ids == unknown_id))
    share = unknown / max(len(tokens.ids) - _MARKERS_PER_TEXT * len(tokens), unknown, 1)
    finding = f"{encoder} turns {share:.0%} of the text into unknown tokens"
    example = "" if encoder == DEFAULT_ENCODER else f", such as the multilingual {DEFAULT_ENCODER}"
    if share >= _REFUSAL_SHARE:
        raise UserError(
            f"{finding}: it was made for another language, or the file was decoded wrongly (data.encoding). "
            f"Set model.encoder to one that knows the texts' language{example}."
        )
    return [f"{finding}; an encoder that knows its language may do better{example}."] if share >= _NOTE_SHARE else []
