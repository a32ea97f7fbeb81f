"""An encoder and a head."""

import numpy as np
import torch
from torch import Tensor, nn

from msdf.config.schema import ModelConfig
from msdf.models.attention import SelfAttention
from msdf.models.blueprint import Blueprint
from msdf.models.encoder import Encoder, WordVectors
from msdf.models.head import head_class
from msdf.models.heads.options import BUILT_IN, ScratchOptions
from msdf.models.kernels import use_fast_kernels
from msdf.models.layout import Layout
from msdf.models.recurrent import Bidirectional


class Classifier(nn.Module):
    def __init__(self, blueprint: Blueprint, choice: ModelConfig, classes: int, packed: bool, seed: int = 0) -> None:
        super().__init__()
        self.options = options = choice.options
        self.classes, self.packed = classes, packed
        self.encoder: Encoder | WordVectors = (
            WordVectors(blueprint, options.embedding_dim)
            if isinstance(options, ScratchOptions)
            else Encoder(blueprint, choice, packed)
        )
        torch.manual_seed(seed)
        self.head = head_class(choice.arch)(self.encoder.width, classes, options)
        if packed:
            use_fast_kernels(self)
        for module in self.head.modules():
            if isinstance(module, Bidirectional):
                module.graphed = packed and choice.arch in BUILT_IN
            elif isinstance(module, SelfAttention):
                module.flash = packed

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Logits for texts whose ids are laid end to end."""
        layout = Layout(lengths, self.device)
        return self.head(self.encoder(layout.tensor(ids), layout, self.head.first_token_only)).float()
