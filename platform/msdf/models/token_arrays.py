"""Texts as token ids, laid end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from msdf.pairs import PAIR_MARK

if TYPE_CHECKING:
    import pyarrow as pa
    from tokenizers import Tokenizer

WHOLE = 10_000_000  # tokens: more than any text has
MOST_CHUNKS = 32
_TEXTS_AT_ONCE = 4096
_CHARACTERS_PER_TOKEN = 6  # a first guess, on the high side
# Extra tokens to read, so that cutting a text mid-word changes no kept token. A WordPiece word has at most 100.
_MARGIN = 128
_MOST_COUNTED = 2_000_000  # characters, which take about a second


@dataclass(frozen=True)
class TokenArrays:
    ids: np.ndarray
    offsets: np.ndarray  # text i is ids[offsets[i]:offsets[i + 1]]
    # By row, the full length of each text that was cut. A float is an estimate from the text's opening.
    uncut: dict[int, int | float] = field(default_factory=dict)
    firsts: np.ndarray | None = None  # of pairs: the length of the first text, with its closing token
    long_texts: str = "start"  # what `take` keeps of one

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def lengths_of(self, rows: np.ndarray, max_length: int) -> np.ndarray:
        whole = self.offsets[rows + 1] - self.offsets[rows]
        if self.long_texts != "chunks":
            return np.minimum(whole, max_length)
        further_chunks = np.maximum(whole - 3, 0) // (max_length - 2)
        return np.minimum(whole + 2 * further_chunks, MOST_CHUNKS * max_length)

    def take(self, rows: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and lengths of those rows, cut to `max_length`. Each text or chunk keeps its two special tokens."""
        lengths, begins, lasts = self.lengths_of(rows, max_length), self.offsets[rows], self.offsets[rows + 1] - 1
        ends, whole = np.cumsum(lengths), lasts + 1 - begins
        row = np.repeat(np.arange(len(rows)), lengths)
        places = np.arange(ends[-1]) - (ends - lengths)[row]
        if self.firsts is not None:  # the longer text of a pair is cut first
            first = self.firsts[rows]
            kept = np.minimum(first, np.maximum(lengths - (whole - first), (lengths + 1) // 2))
            places += (places >= kept[row] - 1) * (first - kept)[row]
        elif self.long_texts == "start_and_end":
            places += (places >= max_length // 2) * (whole - lengths)[row]
        elif self.long_texts == "chunks":
            chunk, inner = np.divmod(places, max_length)
            places = np.select([inner == 0, inner == max_length - 1], [0, whole[row] - 1], places - 2 * chunk)
        places += begins[row]
        places[ends - 1] = lasts
        return self.ids[places].astype(np.int64), lengths


def tokenize(tokenizer: "Tokenizer", texts: "Sequence[str] | pa.Array", max_length: int) -> TokenArrays:
    """Reads only the opening of a long text, so the cost follows `max_length` and not the text's length."""
    tokenizer.encode_special_tokens = True  # a "[SEP]" typed in a text is text
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids, lengths, uncut = [np.empty(0, np.int32)], [0], {}
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        strings = list(chunk) if isinstance(chunk, Sequence) else chunk.to_pylist()
        rows, read = _openings(tokenizer, strings, max_length + _MARGIN)
        for index, row in enumerate(rows):
            if len(row) > max_length:
                size = len(strings[index])
                uncut[start + index] = len(row) if size <= read[index] else (len(row) - 2) * size / read[index] + 2
                del row[max_length - 1 : -1]
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        lengths.extend(map(len, rows))
    return TokenArrays(np.concatenate(ids), np.cumsum(lengths), uncut)


def tokenize_pairs(tokenizer: "Tokenizer", pairs: "Sequence[str] | pa.Array", max_length: int) -> TokenArrays:
    """With the special tokens that the encoder had between two texts in pretraining."""
    parts = [pair.partition(PAIR_MARK) for pair in (pairs if isinstance(pairs, Sequence) else pairs.to_pylist())]
    first, second = (tokenize(tokenizer, [each[side] for each in parts], max_length) for side in (0, 2))
    between = np.array(tokenizer.encode("", "").ids[2:-1], np.int32)
    sides = zip(*(np.split(each.ids, each.offsets[1:-1]) for each in (first, second)), strict=True)
    ids = np.concatenate([piece for one, other in sides for piece in (one, between, other[1:])])
    return TokenArrays(
        ids, np.append(0, (first.lengths + len(between) + second.lengths - 1).cumsum()), {}, first.lengths
    )


def has_segments(tokenizer: "Tokenizer", config: Mapping[str, Any]) -> bool:
    return config.get("type_vocab_size", 0) > 1 and any(tokenizer.encode("a", "b").type_ids)


def _openings(tokenizer: "Tokenizer", texts: list[str], wanted: int) -> tuple[list[list[int]], list[int]]:
    """Tokenizes enough of each text to give `wanted` ids. Returns the ids and each text's limit in characters."""
    characters = _CHARACTERS_PER_TOKEN * wanted
    rows: list[list[int]] = [[]] * len(texts)
    read, pending = [0] * len(texts), list(range(len(texts)))
    while pending:
        encodings = tokenizer.encode_batch_fast([texts[index][:characters] for index in pending])
        for index, encoding in zip(pending, encodings, strict=True):
            rows[index], read[index] = encoding.ids, characters
        pending = [index for index in pending if len(texts[index]) > characters and len(rows[index]) < wanted]
        characters *= 4
    return rows, read


def whole_lengths(tokenizer: "Tokenizer", texts: "pa.Array", tokens: TokenArrays) -> tuple[np.ndarray, np.ndarray]:
    """Each text's length before the cut, and whether that is an estimate. The longest ones are counted in full."""
    lengths, estimated, budget = tokens.lengths, np.zeros(len(tokens), bool), _MOST_COUNTED
    for row, length in sorted(tokens.uncut.items(), key=lambda each: -each[1]):
        if isinstance(length, float) and budget > 0:
            text = texts[row].as_py()
            length, budget = len(tokenizer.encode_batch_fast([text])[0]), budget - len(text)
        lengths[row], estimated[row] = round(length), isinstance(length, float)
    return lengths, estimated
