"""Near-duplicates: texts that differ only in case, spacing or width."""

import hashlib
import re
import string
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from msdf.data.table import CHUNK_ROWS
from msdf.marks import COLUMN_MARK

_INVISIBLE = re.compile("[\u00ad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
# A space matters only between two words of a script that uses spaces.
_NO_WORD = r"[\W\u0e00-\u0eff\u3040-\u9fff]"
_IGNORED_SPACE = re.compile(f" (?:(?<={_NO_WORD} )|(?={_NO_WORD}))")
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = bytes(code for code in range(128) if chr(code).isspace())


def first_near_duplicate(texts: pa.Array) -> np.ndarray:
    """For each of the distinct `texts`, the index of its first near-duplicate, or else its own index."""
    # Arrow has no case folding, and its regular expressions are slow. So a rough hash finds the few worth comparing.
    hashes = np.fromiter(map(hash, _rough_forms(texts)), np.int64, len(texts))
    _, families, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(sizes[families] > 1)
    firsts = np.arange(len(texts), dtype=np.int32)
    seen: dict[str, int] = {}
    for index in suspects.tolist():
        plain = _IGNORED_SPACE.sub("", " ".join(_folded(texts[index].as_py()).split()))
        firsts[index] = seen.setdefault(plain, index)
    return firsts


def text_digests(texts: pa.Array) -> np.ndarray:
    """64 bits for each text, the same for its near-duplicates and in every process. Saved models hold these."""
    return np.frombuffer(b"".join(hashlib.blake2b(form, digest_size=8).digest() for form in _rough_forms(texts)), "<u8")


def _folded(text: str) -> str:
    text = text.replace(COLUMN_MARK, " ")
    # upper() and removing the dot make the Turkish dotted and dotless i equal.
    return _INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).upper().casefold().replace("i\u0307", "i")


def _rough_forms(texts: pa.Array) -> Iterator[bytes]:
    """Each text without its case and any of its spaces."""
    for start in range(0, len(texts), CHUNK_ROWS):
        for text in texts[start : start + CHUNK_ROWS].cast(pa.large_binary()).to_pylist():
            yield (text if text.isascii() else "".join(_folded(text.decode()).split()).encode()).translate(
                _LOWER, _SPACES
            )
