"""Fetches an encoder's configuration, tokenizer and weights from the hub or a folder. Only the driver does."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from transformers.utils import cached_file

from msdf.config.schema import ModelConfig
from msdf.errors import UserError, first_line
from msdf.models.blueprint import Blueprint, embedding_key, first_position

_LONGEST = 8192


@dataclass(frozen=True)
class Pretrained:
    """An encoder short of its weights, which is all that planning needs."""

    choice: ModelConfig
    config: transformers.PreTrainedConfig
    tokenizer: Tokenizer
    unknown_id: int | None
    max_length: int
    revision: str  # the hub's commit, or a digest of a folder's files

    @property
    def layer_parameters(self) -> float:
        return 12 * self.config.num_hidden_layers * self.config.hidden_size**2

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint(self.config.to_dict(), self.tokenizer.get_vocab_size())


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, the file formats and each model's code all raise their own kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The encoder '{name}' brings code of its own. To run that code, set model.trust_remote_code=true."
            ) from error
        raise UserError(
            f"model.encoder: '{name}' is not a model folder or a hub model that can be loaded: {first_line(error)}"
        ) from error


def _source(choice: ModelConfig) -> dict[str, Any]:
    return {"revision": choice.revision, "trust_remote_code": choice.trust_remote_code}


def _revision(choice: ModelConfig) -> str:
    folder = Path(choice.encoder)
    if not folder.is_dir():
        return Path(str(cached_file(choice.encoder, "config.json", revision=choice.revision))).parent.name
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in {".json", ".txt", ".model", ".safetensors", ".bin"}:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def open_encoder(choice: ModelConfig) -> Pretrained:
    with _fetching(choice.encoder):
        config = transformers.AutoConfig.from_pretrained(choice.encoder, **_source(choice))
        wrapper = transformers.AutoTokenizer.from_pretrained(choice.encoder, **_source(choice))
        tokenizer, revision = wrapper.backend_tokenizer, _revision(choice)
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise UserError(
            f"model.encoder: '{choice.encoder}' has no tokenizer files, such as tokenizer.json or vocab.txt."
        )
    if config.is_encoder_decoder or tokenizer.num_special_tokens_to_add(False) != 2:
        raise UserError(
            f"model.encoder: '{choice.encoder}' ({config.model_type}) is not a BERT-like encoder, which reads in both "
            "directions and puts one token before a text and one after it."
        )
    positions = getattr(config, "max_position_embeddings", _LONGEST) - first_position(config)
    longest = min(positions, wrapper.model_max_length, _LONGEST)
    return Pretrained(choice, config, tokenizer, wrapper.unk_token_id, longest, revision)


def load_weights(encoder: Pretrained) -> tuple[dict[str, np.ndarray], str]:
    """The encoder's weights in float32, and the key of its word embeddings."""
    name = encoder.choice.encoder
    with _fetching(name):
        model, loading = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **_source(encoder.choice)
        )
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise UserError(f"model.encoder: '{name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
    return {key: value.numpy() for key, value in model.state_dict().items()}, embedding_key(model)
