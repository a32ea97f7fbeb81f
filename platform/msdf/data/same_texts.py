"""Texts that differ only in case, spacing or width. A model that has seen one has as good as seen the others."""

import re
import string
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from msdf.data.table import CHUNK_ROWS

_INVISIBLE = re.compile("[\u00ad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
# A space counts only between two words, and not in the scripts that write none.
_NO_WORD = r"[\W\u0e00-\u0eff\u3040-\u9fff]"
_IDLE_SPACE = re.compile(f" (?:(?<={_NO_WORD} )|(?={_NO_WORD}))")
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = bytes(code for code in range(128) if chr(code).isspace())


def first_alike(texts: pa.Array) -> np.ndarray:
    """For each of the distinct `texts`, the index of the first that is like it, which is mostly its own."""
    # Arrow has no case folding, and its regular expressions are slow. So a rough hash finds the few worth comparing.
    hashes = np.fromiter(map(_rough_hash, _each(texts.cast(pa.large_binary()))), np.int64, len(texts))
    _, families, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(sizes[families] > 1)
    firsts = np.arange(len(texts), dtype=np.int32)
    seen: dict[str, int] = {}
    for index in suspects.tolist():
        plain = _IDLE_SPACE.sub("", " ".join(_folded(texts[index].as_py()).split()))
        firsts[index] = seen.setdefault(plain, index)
    return firsts


def _folded(text: str) -> str:
    # By way of capitals, and without the dot, for Turkish: its two i's become one.
    return _INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).upper().casefold().replace("i\u0307", "i")


def _rough_hash(text: bytes) -> int:
    if not text.isascii():
        text = "".join(_folded(text.decode()).split()).encode()
    return hash(text.translate(_LOWER, _SPACES))


def _each(texts: pa.Array) -> Iterator[bytes]:
    for start in range(0, len(texts), CHUNK_ROWS):
        yield from texts[start : start + CHUNK_ROWS].to_pylist()
