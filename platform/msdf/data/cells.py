"""Values of any type as strings, so that a row reads the same in every format."""

import datetime
import json
import math
import unicodedata
from collections.abc import Sequence

import pyarrow as pa

from msdf.data.wording import excerpt
from msdf.errors import UserError


def cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, list | tuple):
        # A list within a list is not quoted again, which would double its backslashes at every level.
        items = [str(item) if isinstance(item, list) and len(value) > 1 else cell_text(item) for item in value]
        return json.dumps(items, ensure_ascii=False) if len(items) > 1 else "".join(items)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def clean_text(text: str) -> str:
    """A text as a model is given it: without the differences that come from where it was saved."""
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\r", "\n"))


def string_array(cells: Sequence[str], source: str) -> pa.Array:
    try:
        return pa.array(cells, pa.large_string())
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end]
        raise UserError(
            f"{source} holds half of a character (a lone surrogate), at the end of {excerpt(around)}. "
            "The text was probably cut inside an emoji: remove that half."
        ) from None
