"""Whether an encoder's vocabulary covers the texts."""

import numpy as np

from msdf.config.schema import DEFAULT_ENCODER
from msdf.errors import UserError
from msdf.models.token_arrays import TokenArrays

# Unknown tokens measured on news, reviews and messages: up to 2% with a vocabulary of the texts' language,
# 10 to 16% with a Chinese one on English, 64 to 67% with an English one on Chinese.
NOTE_SHARE = 0.05
REFUSAL_SHARE = 0.30

_MARKERS_PER_TEXT = 2  # the opening and closing tokens, which would hide the unknowns of short texts


def check_tokenizer(tokens: TokenArrays, unknown_id: int | None, encoder: str) -> list[str]:
    """Refuse an encoder that cannot read much of the text; return a note if it cannot read some."""
    if unknown_id is None:
        return []
    unknown = int(np.count_nonzero(tokens.ids == unknown_id))
    share = unknown / max(len(tokens.ids) - _MARKERS_PER_TEXT * len(tokens), unknown, 1)
    finding = f"{encoder} turns {share:.0%} of the text into unknown tokens"
    example = "" if encoder == DEFAULT_ENCODER else f", such as the multilingual {DEFAULT_ENCODER}"
    if share >= REFUSAL_SHARE:
        raise UserError(
            f"{finding}: it was made for another language, or the file was decoded wrongly (data.encoding). "
            f"Set model.encoder to one that knows the texts' language{example}."
        )
    return [f"{finding}; an encoder that knows its language may do better{example}."] if share >= NOTE_SHARE else []
