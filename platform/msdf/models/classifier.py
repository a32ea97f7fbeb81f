"""An encoder joined to a head, and its predictions for many texts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from msdf.config.schema import ModelConfig
from msdf.environment import gpu_preview
from msdf.models.attention import SelfAttention
from msdf.models.encoder import Encoder, WordVectors
from msdf.models.heads.base import head_class
from msdf.models.heads.msdf import Afm
from msdf.models.heads.options import BUILT_IN, ScratchOptions
from msdf.models.kernels import use_fast_kernels
from msdf.models.packing import Layout, Tokens, upload
from msdf.models.pretrained import EncoderSpec
from msdf.models.probe import LinearProbe
from msdf.models.recurrent import Bidirectional
from msdf.models.token_arrays import TokenArrays, split_chunks


class Classifier(nn.Module):
    in_chunks = False  # whether a text may be several, each with its special tokens

    def __init__(
        self,
        spec: EncoderSpec,
        choice: ModelConfig,
        classes: int,
        packed: bool,
        seed: int = 0,
        device: torch.device | str = "cpu",
        has_threshold: bool = False,
    ) -> None:
        super().__init__()
        self.options = options = choice.options
        self.classes, self.packed = classes, packed
        # Not the head, which must draw the same first weights on every device.
        with torch.device(device if gpu_preview() else "cpu"):
            self.encoder: Encoder | WordVectors = (
                WordVectors(spec, options.embedding_dim)
                if isinstance(options, ScratchOptions)
                else Encoder(spec, choice, packed)
            )
        torch.manual_seed(seed)
        self.head = head_class(choice.arch)(self.encoder.width, classes, options)
        self.probe = LinearProbe(self.encoder.width, classes) if choice.linear_probe else None
        self.temperature = nn.Buffer(torch.ones(())) if choice.temperature_scaling else None
        self.threshold = nn.Buffer(torch.tensor(0.5)) if has_threshold else None  # saved with the weights
        if packed:
            use_fast_kernels(self)
        for module in self.head.modules():
            if isinstance(module, Bidirectional | Afm):
                module.graphed = packed and choice.arch in BUILT_IN
            if isinstance(module, Bidirectional):
                module.fuses = packed
            if isinstance(module, SelfAttention):
                module.flash = packed
        self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Logits for texts whose ids are laid end to end."""
        return self.calibrated(self._by_text(self._logits, ids, lengths))

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits if self.training or self.temperature is None else logits / self.temperature

    def mean_vectors(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        return self._by_text(lambda *texts: self.encoder(*texts, False).mean().float(), ids, lengths)

    @property
    def reads_first_token_only(self) -> bool:
        return self.head.first_token_only and self.probe is None

    def _logits(self, ids: Tensor, layout: Layout) -> Tensor:
        return self.classify(self.encoder(ids, layout, self.reads_first_token_only))

    def classify(self, tokens: Tokens) -> Tensor:
        logits = self.head(tokens).float()
        return logits if self.probe is None else logits + self.probe(tokens.mean())

    def _by_text(self, compute: Callable[[Tensor, Layout], Tensor], ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Of a text in chunks, the mean of theirs, weighted by length."""
        if not self.in_chunks:
            layout = Layout(lengths, self.device)
            return compute(layout.tensor(ids), layout)
        sizes, text, shares = split_chunks(ids, lengths)
        layout = Layout(sizes, self.device)
        weighted = compute(layout.tensor(ids), layout) * layout.tensor(shares)[:, None]
        return Layout(np.bincount(text), self.device).pad(weighted).sum(1)


def _batch_tokens(model: Classifier) -> int:
    """A CPU is fastest while a layer's activations fit its cache; a GPU wants far more."""
    return max(2**20 // model.encoder.width, 2048) if model.device.type == "cpu" else 16384


def map_rows(
    model: Classifier,
    compute: Callable[[np.ndarray, np.ndarray], Tensor],
    width: int,
    tokens: TokenArrays,
    max_length: int,
    rows: np.ndarray | None = None,
    batch_tokens: int | None = None,
    after_batch: Callable[[], None] = lambda: None,
) -> Tensor:
    """`width` numbers for each row, from the model in evaluation mode."""
    rows = np.arange(len(tokens)) if rows is None else rows
    budget = batch_tokens or _batch_tokens(model)
    model.eval()
    with torch.no_grad():
        result = torch.empty(len(rows), width, device=model.device)
        for batch in tokens.batches(rows, max_length, budget):
            result[upload(batch, model.device)] = compute(*tokens.take(rows[batch], max_length))
            after_batch()
    return result
