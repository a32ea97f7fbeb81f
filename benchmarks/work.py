"""The arithmetic that a training step cannot do without."""

import numpy as np

from msdf.training.learner import Learner


def useful_work(learner: Learner, rows: np.ndarray) -> float:
    """FLOP of the forward and backward products for those rows' real tokens: the layers, BMHA, and each attention."""
    model, lengths = learner.model, learner.inputs.tokens["train"].lengths_of(rows, learner.max_length)
    idle = ["embeddings", "vcdm", "classify"]
    if model.head.first_token_only:
        idle += [f"layer.{model.encoder.depth - 1}.{part}" for part in ("attention.output", "intermediate", "output")]
    per_token = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if weight.dim() == 2 and not any(part in name for part in idle)
    )
    attention = 2 * model.encoder.width * (model.encoder.depth + (not model.head.first_token_only))
    return 6 * float(per_token * lengths.sum() + attention * (lengths**2).sum())
