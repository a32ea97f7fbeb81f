"""Turns token ids into vectors with Transformers' own model, on packed batches where that is exact, else padded."""

import re
import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from msdf.config.schema import ModelConfig
from msdf.models import fused
from msdf.models.attention import attend, flash_attend, flash_fits
from msdf.models.graphs import Graphed
from msdf.models.kernels import spare_rows
from msdf.models.packing import Layout, Spans, Tokens
from msdf.models.pretrained import BERT_LAYERS, DECODERS, PACKABLE, EncoderSpec, embedding_key, first_position
from msdf.models.shared_tokens import MARKS, SharedTokens


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | Spans,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if isinstance(layout, Spans):
        return flash_attend(layout, query, key, value, dropout, sliding_window)[None], None
    return attend(layout, query, key, value, dropout, sliding_window)[None], None


transformers.AttentionInterface.register("msdf_packed", _packed_attention)


def _gpu_filler(tokens: int) -> np.ndarray:
    """Lengths of filler texts that round `tokens` up by about 3%.

    Batches of one rounded size get the same number of fillers, because a CUDA graph needs fixed shapes.
    """
    unit = max(2 ** (tokens.bit_length() - 5), 128)
    count = unit // 64
    return (np.arange(count) + count + -(tokens + count) % unit) // count


def _segment_ids(ids: Tensor, layout: Layout) -> Tensor:
    """1 after a pair's first closing token. Typed in a text, that token is spelt out, so it marks nothing else."""
    closing = (ids == ids[-1]).long()
    before = closing.cumsum(0) - closing
    return (before > before[layout.tensor(layout.starts[layout.text_of])]).long()


def _keep_rows(embeddings: Any, tokens: np.ndarray) -> None:
    """Shrinks the table to one zeroed row for each of `tokens`.

    The module is changed in place, not replaced, because some encoders' modules also scale their rows.
    """
    size, width = embeddings.weight.shape
    row_of = torch.zeros(size, dtype=torch.long)
    row_of[torch.tensor(tokens, dtype=torch.long)] = torch.arange(len(tokens))
    embeddings.weight, embeddings.padding_idx = nn.Parameter(torch.zeros(len(tokens), width)), None
    embeddings.row_of = nn.Buffer(row_of, persistent=False)
    embeddings.register_forward_pre_hook(lambda module, inputs: (module.row_of[inputs[0]], *inputs[1:]))


class WordVectors(nn.Module):
    """The encoder of a from-scratch model. Vectors start at zero, so an unseen word has no effect."""

    embedding_key = "embeddings.weight"

    def __init__(self, spec: EncoderSpec, width: int) -> None:
        super().__init__()
        self.width, self.depth = width, 0
        tokens = np.arange(spec.vocabulary_size) if spec.tokens_in_use is None else spec.tokens_in_use
        self.embeddings = nn.Embedding(spec.vocabulary_size, width, device="meta")
        _keep_rows(self.embeddings, tokens)

    def level_of(self, parameter: str) -> int:
        return 0

    def forward(self, ids: Tensor, layout: Layout, first_token_only: bool) -> Tokens:
        return Tokens(self.embeddings(ids), layout)


class Encoder(nn.Module):
    def __init__(self, spec: EncoderSpec, choice: ModelConfig, packed: bool) -> None:
        super().__init__()
        config = _configure(spec, choice)
        self.layers, self.segments = choice.layers, spec.segments
        self.depth = config.num_hidden_layers
        self.width = config.hidden_size * (4 if choice.layers == "concat_last_four" else 1)
        self.packed = packed and config.model_type in PACKABLE and not getattr(config, "is_decoder", False)
        with no_init_weights():
            self.model = transformers.AutoModel.from_config(
                config,
                dtype=torch.float32,
                trust_remote_code=choice.trust_remote_code,
                attn_implementation="msdf_packed" if self.packed else None,
                **_code_revision(config, spec),
            )
        if hasattr(self.model, "pooler"):
            self.model.pooler = None
        if spec.tokens_in_use is not None:
            _keep_rows(self.model.get_input_embeddings(), spec.tokens_in_use)
        self.embedding_key = f"model.{embedding_key(self.model)}"
        width = self.model.get_input_embeddings().weight.shape[1]
        self.shared_tokens = SharedTokens(width) if choice.mark_shared_tokens else None
        if spec.weights:
            with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only
                for name, tensor in self.model.state_dict().items():
                    tensor.copy_(torch.from_numpy(spec.weights[name]))
                if self.shared_tokens and MARKS in spec.weights:  # a saved model's
                    self.shared_tokens.marks.data.copy_(torch.from_numpy(spec.weights[MARKS]))

    def level_of(self, parameter: str) -> int:
        """0 for the embeddings, 1 for the lowest layer, and so on up."""
        if layer := re.search(r"\.layers?\.(\d+)\.", parameter):
            return int(layer[1]) + 1
        return 0 if any(part in parameter for part in ("embeddings", "embed_tokens", MARKS)) else self.depth

    def forward(self, ids: Tensor, layout: Layout, first_token_only: bool) -> Tokens:
        if not self.packed:
            padded = layout.pad(ids, self.model.config.pad_token_id or 0)
            segments = layout.pad(_segment_ids(ids, layout)) if self.segments else None
            hidden = layout.pack(self.read_padded(padded, layout.mask.long(), segments))
            if self.model.config.model_type in DECODERS:  # the closing token's vector goes first
                earlier = (layout.positions - 1) % layout.lengths[layout.text_of]
                hidden = hidden.index_select(0, layout.tensor(layout.starts[layout.text_of] + earlier))
            return Tokens(hidden, layout)
        config = self.model.config
        graphed = flash_fits(layout.device, config.hidden_size // config.num_attention_heads)
        # Filler texts round the batch up to a shape that the kernels, or the graphs, have seen before.
        filler = _gpu_filler(len(ids)) if graphed else np.ones(spare_rows(len(ids)), np.int64)
        filled, spare = Layout(np.concatenate([layout.lengths, filler]), layout.device), int(filler.sum())
        positions = layout.tensor(np.pad(layout.positions, (0, spare)) + first_position(config))
        if self.segments:
            positions = torch.stack([positions, nn.functional.pad(_segment_ids(ids, layout), (0, spare))])
        if self.shared_tokens:
            ids = layout.pack(self.shared_tokens.flag(layout.pad(ids), layout.mask))
        inputs = (torch.cat([ids, ids[:1].expand(spare)]), positions)
        can_skip = first_token_only and config.model_type in BERT_LAYERS and self.reads_one_layer
        firsts = len(layout.lengths) if can_skip else 0
        if graphed:
            longest = max(2 ** (filled.longest - 1).bit_length(), 128)
            hidden = self._graphed(
                Encoder._read_spans, self.training, *inputs, filled.spans.bounds, longest=longest, firsts=firsts
            )
        else:
            hidden = self._read_packed(*inputs, filled, layout.tensor(layout.starts) if firsts else None)
        if firsts:
            return Tokens(hidden, Layout(np.ones_like(layout.lengths), layout.device))
        return Tokens(hidden[: len(ids)], layout)

    def read_padded(self, ids: Tensor, mask: Tensor, segments: Tensor | None) -> Tensor:
        ids = self.shared_tokens.flag(ids, mask > 0) if self.shared_tokens else ids
        return self._read(ids, attention_mask=mask, **({} if segments is None else {"token_type_ids": segments}))

    @cached_property
    def _graphed(self) -> Graphed:
        return Graphed(self, (self.model.config.to_json_string(use_diff=False), self.layers), Encoder._to_bf16)

    def _to_bf16(self) -> None:
        """The embeddings stay in float32, because their gradients are long sums."""
        for name, parameter in self.model.named_parameters():
            if not name.startswith("embeddings."):
                parameter.data = parameter.data.bfloat16()
        self.model.embeddings.register_forward_hook(lambda _module, _inputs, output: output.bfloat16())
        config = self.model.config
        if config.model_type in BERT_LAYERS and fused.runs_on(self.model.device):
            from msdf.models.fused.layer import FusedLayer

            for number, layer in enumerate(self.model.encoder.layer if FusedLayer.fits(config) else (), 1):
                layer.forward = FusedLayer(layer, is_last=number == self.depth)

    def _read_spans(self, ids: Tensor, positions: Tensor, bounds: Tensor, longest: int, firsts: int) -> Tensor:
        return self._read_packed(ids, positions, Spans(bounds, longest), bounds[:firsts] if firsts else None)

    def _read_packed(self, ids: Tensor, positions: Tensor, layout: Layout | Spans, starts: Tensor | None) -> Tensor:
        """Every token's vector, or only those at `starts`. A second row of `positions` holds segment ids."""
        places = dict(zip(("position_ids", "token_type_ids"), positions.view(-1, 1, len(ids)), strict=False))
        inputs = {"ids": ids[None], **places, "layout": layout, "starts": starts}
        if starts is None:
            return self._read(**inputs).squeeze(0)
        # After the last attention no token reads another, so only the first tokens need to go on.
        after_attention = self.model.encoder.layer[-1].attention.output
        with after_attention.register_forward_pre_hook(lambda _, pair: tuple(x.index_select(1, starts) for x in pair)):
            return self._read(**inputs).squeeze(0)

    @property
    def reads_one_layer(self) -> bool:
        return self.layers in ("last", "second_to_last")

    def _read(self, ids: Tensor, **inputs: Any) -> Tensor:
        if self.shared_tokens:
            inputs["inputs_embeds"] = self.shared_tokens(ids, self.model.get_input_embeddings())
        else:
            inputs["input_ids"] = ids
        output = self.model(**inputs, output_hidden_states=not self.reads_one_layer)
        if self.reads_one_layer:
            return output.last_hidden_state
        lower = output.hidden_states[1:-1] if self.layers == "sum_all" else output.hidden_states[-4:-1]
        # A pre-norm encoder's inner layers have far larger values than its output, so they get its final norm too.
        norm = getattr(
            self.model, "norm" if self.model.config.model_type in DECODERS else "final_norm", lambda hidden: hidden
        )
        layers = [*map(norm, lower), output.last_hidden_state]
        return torch.cat(layers, -1) if self.layers == "concat_last_four" else torch.stack(layers).sum(0)


def _code_revision(config: Any, spec: EncoderSpec) -> dict[str, Any]:
    """Pins the code of an encoder that ships code in its own repository to the same commit as its weights."""
    own = not type(config).__module__.startswith("transformers.") and "--" not in config.auto_map.get("AutoModel", "--")
    return {"code_revision": spec.revision} if own else {}


def _configure(spec: EncoderSpec, choice: ModelConfig) -> Any:
    saved = dict(spec.config)
    if saved["model_type"] in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)
    else:
        config = transformers.AutoConfig.from_pretrained(
            choice.encoder, revision=spec.revision, trust_remote_code=choice.trust_remote_code
        )
    if config.model_type in DECODERS:
        config.use_cache = False
    if choice.layers == "second_to_last":
        config.num_hidden_layers -= 1
    return config
