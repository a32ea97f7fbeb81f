"""Texts as token ids, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa
    from tokenizers import Tokenizer

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class TokenArrays:
    ids: np.ndarray
    offsets: np.ndarray  # text i is ids[offsets[i]:offsets[i + 1]]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def lengths_of(self, rows: np.ndarray, max_length: int) -> np.ndarray:
        return np.minimum(self.offsets[rows + 1] - self.offsets[rows], max_length)

    def take(self, rows: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and lengths of those rows, each cut to `max_length` but keeping its closing token."""
        lengths = self.lengths_of(rows, max_length)
        ends = np.cumsum(lengths)
        places = np.arange(ends[-1]) + np.repeat(self.offsets[rows] - (ends - lengths), lengths)
        places[ends - 1] = self.offsets[rows + 1] - 1
        return self.ids[places].astype(np.int64), lengths


def tokenize(tokenizer: "Tokenizer", texts: "Sequence[str] | pa.Array", max_length: int) -> TokenArrays:
    tokenizer.encode_special_tokens = True  # a "[SEP]" typed in a text is text
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    ids, lengths = [np.empty(0, np.int32)], [0]
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        strings = list(chunk) if isinstance(chunk, Sequence) else chunk.to_pylist()
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(strings)]
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        lengths.extend(map(len, rows))
    return TokenArrays(np.concatenate(ids), np.cumsum(lengths))
