"""The corpus and each encoder's view of it. Data is read once, and tokenized once for each encoder."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from msdf.config.schema import ModelConfig
from msdf.data.corpus import Corpus
from msdf.data.coverage import check_tokenizer
from msdf.models.pretrained import Pretrained, load_weights, open_encoder
from msdf.models.token_arrays import TokenArrays, tokenize
from msdf.training.inputs import Inputs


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

    def share_cut(self, max_length: int) -> float:
        # Texts were cut at the encoder's limit already, so one that reaches it counts as cut.
        whole = min(max_length, self.encoder.max_length - 1)
        return 1 - int(np.searchsorted(self.sorted_lengths, whole, "right")) / len(self.sorted_lengths)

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
        blueprint = replace(self.encoder.blueprint, weights=weights, tokens_in_use=self.tokens_in_use)
        splits = {"train": self.corpus.train, "validation": self.corpus.validation}
        labels = {name: split.labels for name, split in splits.items() if split.labels is not None}
        return Inputs(blueprint, self.corpus.labels, self.tokens, labels)


class Materials:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.encoders: dict[str, Tokenized] = {}

    def of(self, choice: ModelConfig) -> Tokenized:
        if choice.source not in self.encoders:
            encoder = open_encoder(choice)
            tokens = {
                name: tokenize(encoder.tokenizer, split.texts, encoder.max_length)
                for name, split in self.corpus.splits.items()
            }
            notes = check_tokenizer(tokens["train"], encoder.unknown_id, choice.encoder)
            self.encoders[choice.source] = Tokenized(encoder, self.corpus, tokens, notes)
        return self.encoders[choice.source]
