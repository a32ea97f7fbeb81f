"""The corpus and each encoder's view of it. Data is read once, and tokenized once for each encoder."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from msdf.config.origin import Origin
from msdf.config.schema import ModelConfig
from msdf.data.corpus import Corpus
from msdf.data.coverage import check_tokenizer
from msdf.models.pretrained import Pretrained, load_weights, open_encoder
from msdf.models.token_arrays import TokenArrays, tokenize, whole_lengths
from msdf.training.inputs import Inputs

_QUANTILES = {"median": 0.5, "p95": 0.95, "max": 1}


@dataclass(frozen=True)
class Tokenized:
    encoder: Pretrained
    corpus: Corpus
    tokens: dict[str, TokenArrays]
    notes: list[str]

    @cached_property
    def sorted_lengths(self) -> np.ndarray:
        return np.sort(self.tokens["train"].lengths)

    def length_covering(self, share: float) -> int:
        """The least max_length that leaves this share of the training texts whole."""
        return max(int(self.sorted_lengths[int(np.ceil(share * len(self.sorted_lengths))) - 1]), 3)

    def describe_lengths(self, max_length: int) -> dict[str, Any]:
        """Of the training texts as they are, before any cut."""
        lengths, estimated = whole_lengths(self.encoder.tokenizer, self.corpus.train.texts, self.tokens["train"])
        order = np.argsort(lengths, kind="stable")
        rows = {name: order[math.ceil(share * len(order)) - 1] for name, share in _QUANTILES.items()}
        return {name: int(lengths[row]) for name, row in rows.items()} | {
            "estimated": [name for name, row in rows.items() if estimated[row]],
            "max_length": max_length,
            "cut": float((lengths > max_length).mean()),
        }

    def share_without_last_column(self, max_length: int) -> float:
        """Of the rows with several text columns, those that are cut before the last one begins."""
        before = tokenize(self.encoder.tokenizer, self.corpus.before_last_column, max_length)
        return float((before.lengths >= max_length).mean()) if len(before) else 0.0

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
        encoder_spec = replace(self.encoder.spec, weights=weights, tokens_in_use=self.tokens_in_use)
        splits = {"train": self.corpus.train, "validation": self.corpus.validation}
        labels = {name: split.labels for name, split in splits.items() if split.labels is not None}
        return Inputs(encoder_spec, self.corpus.task, self.tokens, labels)


class TokenizedData:
    def __init__(self, corpus: Corpus, origin: Origin) -> None:
        self.corpus, self.origin = corpus, origin
        self.encoders: dict[str, Tokenized] = {}

    def of(self, choice: ModelConfig) -> Tokenized:
        if choice.source not in self.encoders:
            encoder = open_encoder(choice, self.origin.commit_of(choice.source))
            tokens = {
                name: tokenize(encoder.tokenizer, split.texts, encoder.max_length)
                for name, split in self.corpus.splits.items()
            }
            notes = check_tokenizer(tokens["train"], encoder.unknown_id, choice.encoder)
            self.encoders[choice.source] = Tokenized(encoder, self.corpus, tokens, notes)
        return self.encoders[choice.source]
