"""What planning knows of an encoder, apart from the model code, which takes seconds to import."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

BERT_LAYERS = {"bert", "roberta", "xlm-roberta"}
PACKABLE = BERT_LAYERS | {"distilbert", "modernbert"}
_POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "mpnet"}


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build an encoder without the hub."""

    config: dict[str, Any]
    vocabulary_size: int
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    # The token ids that the data holds. Only their embeddings are kept, which spares the optimizer the rest.
    tokens_in_use: np.ndarray | None = None
    revision: str | None = None  # the commit to take an encoder's own code from


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in _POSITIONS_AFTER_PADDING else 0


def embedding_key(model: Any) -> str:
    return next(name for name, weight in model.named_parameters() if weight is model.get_input_embeddings().weight)
