"""Texts as token ids, laid end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from msdf.marks import COLUMN_MARK, PAIR_MARK

if TYPE_CHECKING:
    import pyarrow as pa
    from tokenizers import Tokenizer

WHOLE = 10_000_000  # tokens: more than any text has
MOST_CHUNKS = 32
_MOST_COLUMNS = 32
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
    columns: np.ndarray | None = None  # of texts from several columns: [texts, columns], the tokens of each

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
        elif self.columns is not None:
            sizes = self.columns[rows]
            kept = _shares(sizes, max_length - 2)
            places += ((places[:, None] > kept.cumsum(1)[row]) * (sizes - kept)[row]).sum(1)
        places += begins[row]
        places[ends - 1] = lasts
        return self.ids[places].astype(np.int64), lengths

    def select(self, rows: np.ndarray) -> "TokenArrays":
        """Those rows, which may repeat, as arrays of their own."""
        lengths = self.lengths[rows]
        offsets = np.append(0, lengths.cumsum())
        ids = self.ids[np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], lengths)]
        firsts, columns = (None if each is None else each[rows] for each in (self.firsts, self.columns))
        return TokenArrays(ids, offsets, {}, firsts, self.long_texts, columns)

    def followed_by(self, more: "TokenArrays") -> "TokenArrays":
        ids, offsets = np.append(self.ids, more.ids), np.append(self.offsets, self.offsets[-1] + more.offsets[1:])
        if self.firsts is not None and more.firsts is not None:
            return TokenArrays(ids, offsets, firsts=np.append(self.firsts, more.firsts))
        sizes = [each.lengths[:, None] - 2 if each.columns is None else each.columns for each in (self, more)]
        most = max(each.shape[1] for each in sizes)
        columns = np.vstack([np.pad(each, ((0, 0), (0, most - each.shape[1]))) for each in sizes])
        return TokenArrays(ids, offsets, columns=columns if most > 1 else None)

    def batches(self, rows: np.ndarray, max_length: int, budget: int) -> Iterator[np.ndarray]:
        """Places in `rows` of texts of like length, with at most `budget` tokens in a batch."""
        lengths = self.lengths_of(rows, max_length)
        order, start = np.argsort(-lengths, kind="stable"), 0
        while start < len(order):
            count = max(budget // lengths[order[start]], 1)
            yield order[start : start + count]
            start += count


def _shares(sizes: np.ndarray, room: int) -> np.ndarray:
    """How many tokens each column keeps: an equal share of the room, and what shorter ones leave of theirs."""
    kept, rows = np.zeros_like(sizes), np.arange(len(sizes))
    for done, column in enumerate(np.argsort(sizes, 1, kind="stable").T):
        kept[rows, column] = np.minimum(sizes[rows, column], (room - kept.sum(1)) // (sizes.shape[1] - done))
    return kept


def split_chunks(ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of texts that were taken in chunks: each chunk's length, its text, and its share of that text."""
    ends = np.flatnonzero(ids == ids[-1]) + 1
    sizes, text = np.diff(ends, prepend=0), np.searchsorted(lengths.cumsum(), ends)
    return sizes, text, (sizes / lengths[text]).astype(np.float32)


def tokenize(
    tokenizer: "Tokenizer", texts: "Sequence[str] | pa.Array", max_length: int, paired: bool = False
) -> TokenArrays:
    """A text that was joined from several columns keeps up to `max_length` tokens of each."""
    if paired:
        return tokenize_pairs(tokenizer, texts, max_length)
    if not any(COLUMN_MARK in text for chunk in _string_chunks(texts) for text in chunk):
        return _tokenize_plain(tokenizer, texts, max_length)
    cells = [text.split(COLUMN_MARK, _MOST_COLUMNS - 1) for chunk in _string_chunks(texts) for text in chunk]
    counts = np.array([len(row) for row in cells])
    # Byte-level BPE needs the space before a later column's first word.
    spaced = [" " * bool(place) + cell.replace(COLUMN_MARK, " ") for row in cells for place, cell in enumerate(row)]
    parts, firsts = _tokenize_plain(tokenizer, spaced, max_length), counts.cumsum() - counts
    columns = np.zeros((len(cells), counts.max()), np.int64)
    columns[np.arange(counts.max()) < counts[:, None]] = parts.lengths - 2
    joints = np.delete(parts.offsets[:-1], firsts)  # where one column's closing token meets the next one's opening
    ids, whole = np.delete(parts.ids, np.append(joints - 1, joints)), parts.lengths.astype(float)
    whole[list(parts.uncut)] = list(parts.uncut.values())
    totals, lengths = np.add.reduceat(whole - 2, firsts) + 2, columns.sum(1) + 2
    uncut = {row: totals[row].item() for row in np.flatnonzero(totals > lengths).tolist()}
    return TokenArrays(ids, np.append(0, lengths.cumsum()), uncut, columns=columns)


def _string_chunks(texts: "Sequence[str] | pa.Array") -> Iterator[list[str]]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        yield list(chunk) if isinstance(chunk, Sequence) else chunk.to_pylist()


def _tokenize_plain(tokenizer: "Tokenizer", texts: "Sequence[str] | pa.Array", max_length: int) -> TokenArrays:
    """Reads only the opening of a long text, so the cost follows `max_length` and not the text's length."""
    tokenizer.encode_special_tokens = True  # a "[SEP]" typed in a text is text
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids, lengths, uncut = [np.empty(0, np.int32)], [0], {}
    for strings in _string_chunks(texts):
        start = len(lengths) - 1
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
    first, second = (_tokenize_plain(tokenizer, [each[side] for each in parts], max_length) for side in (0, 2))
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
            text = texts[row].as_py().replace(COLUMN_MARK, " ")
            length, budget = len(tokenizer.encode_batch_fast([text])[0]), budget - len(text)
        lengths[row], estimated[row] = round(length), isinstance(length, float)
    return lengths, estimated
