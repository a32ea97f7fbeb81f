"""LoRA, through PEFT: adapters on the encoder's linear layers are trained in place of its weights."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from msdf.models.classifier import Classifier
from msdf.models.encoder import Encoder

_SCALE = 2  # PEFT's alpha over the rank


def add_adapters(model: Classifier, rank: int) -> None:
    import peft

    assert isinstance(model.encoder, Encoder)
    encoder = model.encoder.model
    linear = [name for name, module in encoder.named_modules() if isinstance(module, nn.Linear)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=linear), encoder)


def merged(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """A copy of a model's weights, as those of one without adapters."""
    weights = {}
    for name, value in state.items():
        if (layer := name.removesuffix(".base_layer.weight")) != name:
            value = value + _SCALE * state[f"{layer}.lora_B.default.weight"] @ state[f"{layer}.lora_A.default.weight"]
        if not name.endswith((".lora_A.default.weight", ".lora_B.default.weight")):
            weights[name.replace(".base_layer.", ".")] = value.to("cpu", copy=True).contiguous().numpy()
    return weights
