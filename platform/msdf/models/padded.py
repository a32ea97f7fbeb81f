"""The same model on padded batches, in operations that can be traced for any batch size and length.

Packed batches take their indices from NumPy, which a trace would fix. Here `packed` holds the padding too.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from msdf.models.attention import SelfAttention
from msdf.models.classifier import Classifier
from msdf.models.encoder import Encoder
from msdf.models.packing import Tokens
from msdf.models.pretrained import BERT_LAYERS, DECODERS
from msdf.models.recurrent import Bidirectional


class PaddedLayout:
    device = torch.device("cpu")

    def __init__(self, mask: Tensor) -> None:
        self.mask, self.lengths = mask, mask.long().sum(1, keepdim=True)
        self.places = torch.arange(mask.shape[1]).expand_as(mask)
        self.positions = self.places.flatten()

    def tensor(self, values: Tensor) -> Tensor:
        return values

    def grid(self, packed: Tensor) -> Tensor:
        """[texts, longest, width], with whatever lies at the padding."""
        return packed.reshape(self.mask.shape[0], self.mask.shape[1], -1)

    def pad(self, packed: Tensor, fill: float = 0) -> Tensor:
        return self.grid(packed).masked_fill(~self.mask[..., None], fill)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def pick(self, packed: Tensor, places: Tensor) -> Tensor:
        """[texts, n, width]: each text's vectors at its own n places."""
        return packed[places + torch.arange(self.mask.shape[0])[:, None] * self.mask.shape[1]]


class PaddedTokens(Tokens):
    layout: PaddedLayout  # type: ignore[assignment]

    @property
    def first(self) -> Tensor:
        return self.layout.grid(self.packed)[:, 0]

    @property
    def last(self) -> Tensor:
        return self.layout.pick(self.packed, self.layout.lengths - 1)[:, 0]

    def mean(self) -> Tensor:
        return self.padded.sum(1) / self.layout.lengths

    def sliced(self, start: int, step: int = 1) -> Tokens:
        kept = self.layout.grid(self.packed)[:, start::step]
        return _tokens(kept, self.layout.mask[:, start::step])

    def windows(self, before: int, after: int, fill: float = 0) -> Tensor:
        wide, longest = (
            functional.pad(self.layout.pad(self.packed, fill), (0, 0, before, after), value=fill),
            self.mask.shape[1],
        )
        near = torch.stack([wide[:, shift : shift + longest] for shift in range(before + 1 + after)], 2)
        return near.masked_fill(~self.mask[..., None, None], 0).flatten(0, 1)  # or the padding would turn to NaN


def _tokens(padded: Tensor, mask: Tensor) -> Tokens:
    return PaddedTokens(padded.flatten(0, 1), PaddedLayout(mask))  # type: ignore[arg-type]


class _Attention(SelfAttention):
    def forward(self, tokens: PaddedTokens) -> Tensor:  # type: ignore[override]
        size = self.out.in_features // self.heads
        parts = tokens.layout.grid(self.project(tokens.packed)).chunk(3, 2)
        query, key, value = (x.reshape(x.shape[0], -1, self.heads, size).transpose(1, 2) for x in parts)
        scores = (query @ key.transpose(2, 3) * size**-0.5).masked_fill(~tokens.mask[:, None, None], -torch.inf)
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).reshape(-1, self.out.in_features))


class _Recurrent(Bidirectional):
    def forward(self, tokens: PaddedTokens) -> Tokens:  # type: ignore[override]
        layout = tokens.layout
        mirrored = (layout.lengths - 1 - layout.places).clamp(min=0)

        def read(cell: nn.RNNBase, padded: Tensor) -> Tensor:
            return layout.pack(cell(padded.transpose(0, 1))[0].transpose(0, 1))

        behind = layout.pack(layout.pick(read(self.behind, layout.pick(tokens.packed, mirrored)), mirrored))
        return tokens.like(torch.cat([read(self.ahead, layout.grid(tokens.packed)), behind], 1))


class PaddedClassifier(nn.Module):
    """Takes over a `Classifier` that is not packed. Texts are padded on the right, and it gives calibrated logits."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, swaps = model, {SelfAttention: _Attention, Bidirectional: _Recurrent}
        for module in model.head.modules():
            module.__class__ = swaps.get(type(module), type(module))
        encoder = model.encoder
        self.kind = encoder.model.config.model_type if isinstance(encoder, Encoder) else None
        self.firsts_only = False
        if isinstance(encoder, Encoder):
            encoder.model.set_attn_implementation("eager")
            if self.kind in BERT_LAYERS and model.reads_first_token_only and encoder.reads_one_layer:
                self.firsts_only, after_attention = True, encoder.model.encoder.layer[-1].attention.output
                after_attention.register_forward_pre_hook(lambda _, pair: tuple(x[:, :1] for x in pair))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        encoder, mask = self.model.encoder, attention_mask > 0
        if isinstance(encoder, Encoder):
            hidden = encoder.read_padded(input_ids, attention_mask, token_type_ids)
        else:
            hidden = encoder.embeddings(input_ids)
        if self.kind in DECODERS:  # the closing token's vector goes first
            layout = PaddedLayout(mask)
            hidden = layout.pick(layout.pack(hidden), torch.where(layout.places > 0, layout.places, layout.lengths) - 1)
        return self.model.calibrated(self.model.classify(_tokens(hidden, mask[:, :1] if self.firsts_only else mask)))
