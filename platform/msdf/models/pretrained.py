"""Fetches an encoder's configuration, tokenizer and weights from the hub or a folder, and checks them.

Only the driver fetches. Workers build their encoder from an `EncoderSpec`.
"""

import copy
import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers.utils import cached_file

from msdf.config.schema import ModelConfig
from msdf.environment import variables
from msdf.errors import UserError, first_line
from msdf.models import saved
from msdf.models.heads.options import BUILT_IN, ScratchOptions, layer_parameters

BERT_LAYERS = {"bert", "roberta", "xlm-roberta"}
PACKABLE = BERT_LAYERS | {"distilbert", "electra", "modernbert"}  # MPNet and DeBERTa have attention of their own
DECODERS = {"llama", "qwen2", "qwen3"}  # whose heads read the last token where others read the first
_TESTED = PACKABLE | DECODERS | {"mpnet", "deberta-v2"}
_POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "mpnet"}
_LONGEST = 8192
_TOKENIZER_PACKAGES = ("fugashi", "rjieba")


@dataclass(frozen=True)
class EncoderSpec:
    """What a worker or a saved model needs to build an encoder without the hub."""

    config: dict[str, Any]
    vocabulary_size: int
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    # The token ids that the data holds. Only their embeddings are kept, which spares the optimizer the rest.
    tokens_in_use: np.ndarray | None = None
    revision: str | None = None  # the commit to take an encoder's own code from
    segments: bool = False  # whether its texts are pairs, and it takes their segment ids


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in _POSITIONS_AFTER_PADDING else 0


def embedding_key(model: Any) -> str:
    return next(name for name, weight in model.named_parameters() if weight is model.get_input_embeddings().weight)


@dataclass(frozen=True)
class Pretrained:
    """An encoder's configuration and tokenizer. Planning needs no weights, so `load_weights` fetches them later."""

    choice: ModelConfig
    config: transformers.PreTrainedConfig
    tokenizer: Tokenizer
    unknown_id: int | None
    max_length: int
    revision: str  # the hub's commit, or a digest of a folder's files
    saved_in: Path | None = None  # the folder of the msdf model that it is taken from

    @property
    def layer_parameters(self) -> float:
        return layer_parameters(self.config)

    @property
    def takes_marks(self) -> bool:
        """Whether it is known to take embeddings in place of ids, as a pair's marks need."""
        return self.config.model_type in _TESTED and not self.choice.trust_remote_code

    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(self.config.to_dict(), self.tokenizer.get_vocab_size(), revision=self.revision)


@contextmanager
def _fetching(name: str, problem: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # Stops Transformers from asking a service on the hub to convert a model that has no safetensors.
        with variables({"DISABLE_SAFETENSORS_CONVERSION": "1"}):
            yield
    except Exception as error:  # the hub, the file formats and each model's code all raise their own kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The encoder '{name}' brings code of its own. To run that code, set model.trust_remote_code=true."
            ) from error
        raise UserError(f"model.encoder: '{name}' {problem}: {first_line(error)}") from error


def _revision(choice: ModelConfig, recorded: str | None) -> str:
    folder = Path(choice.encoder)
    if not folder.is_dir():
        if recorded:
            with suppress(OSError):  # if the commit is gone, the study later reports that the files changed
                return Path(str(cached_file(choice.encoder, "config.json", revision=recorded))).parent.name
        return Path(str(cached_file(choice.encoder, "config.json", revision=choice.revision))).parent.name
    return _folder_digest(folder)


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in {".json", ".txt", ".model", ".safetensors", ".bin"}:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def open_encoder(choice: ModelConfig, recorded: str | None = None) -> Pretrained:
    """Takes every file from one commit of the hub. A stored study passes its own commit as `recorded`."""
    name = choice.encoder
    if folder := saved.model_in(Path(name)):
        return _open_saved(choice, folder)
    with _fetching(name, "is not a model folder or a hub model that can be loaded"):
        revision = _revision(choice, recorded)
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=choice.trust_remote_code
        )
    _check_kind(choice, config)
    wrapper = _open_tokenizer(choice, revision, config.model_type in DECODERS)
    longest = min(_longest(config), wrapper.model_max_length)
    return Pretrained(choice, config, wrapper.backend_tokenizer, wrapper.unk_token_id, longest, revision)


def _longest(config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or -1  # -1 stands for no limit
    return min(positions - first_position(config) if positions > 0 else _LONGEST, _LONGEST)


def _open_saved(choice: ModelConfig, folder: Path) -> Pretrained:
    saved.verify(folder, card := saved.read_card(folder))
    model, fields = card.job["model"], dict(card.encoder_config)
    from_scratch = model["arch"] in BUILT_IN and issubclass(BUILT_IN[model["arch"]][0], ScratchOptions)
    if card.is_exported or from_scratch or fields["model_type"] not in transformers.CONFIG_MAPPING:
        kind = "is exported" if card.is_exported else "has no encoder of one of Transformers' own kinds"
        raise UserError(f"model.encoder: the model in '{folder}' {kind}, so a study cannot go on from it.")
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    config.num_hidden_layers -= model["layers"] == "second_to_last"
    tokenizer = Tokenizer.from_file(str(folder / saved.TOKENIZER))
    unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")
    return Pretrained(choice, config, tokenizer, unknown, _longest(config), _folder_digest(folder), folder)


def _open_tokenizer(choice: ModelConfig, revision: str, is_decoder: bool) -> Any:
    name = choice.encoder
    try:
        with _fetching(name, "has a tokenizer that cannot be loaded"):
            wrapper = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=choice.trust_remote_code
            )
    except UserError as error:
        raise _lacking_package(name, error) or error from error.__cause__
    if not hasattr(wrapper, "backend_tokenizer"):
        raise UserError(
            f"model.encoder: the tokenizer of '{name}', {type(wrapper).__name__}, exists only in Python, and a saved "
            "model needs one that the tokenizers library can run. Choose an encoder that has a tokenizer.json."
        )
    tokenizer = wrapper.backend_tokenizer
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise UserError(f"model.encoder: '{name}' has no tokenizer files, such as tokenizer.json or vocab.txt.")
    tokenizer.no_padding()
    if is_decoder:
        tokenizer.post_processor = _decoder_template(name, wrapper)
    added = tokenizer.encode("a").special_tokens_mask
    before, after = added.index(0), added[::-1].index(0)
    if (before, after) != (1, 1):
        raise UserError(
            f"model.encoder: '{name}' is not a BERT-like encoder, which puts one special token before a text and one "
            f"after it. Its tokenizer puts {before} before and {after} after."
        )
    return wrapper


def _decoder_template(name: str, wrapper: Any) -> TemplateProcessing:
    """One token before a text and another after it, as an encoder has. The second has seen the whole text."""
    if (closing := wrapper.eos_token_id) is None:
        raise UserError(f"model.encoder: the tokenizer of '{name}' has no token for the end of a text.")
    opening = wrapper.bos_token_id
    if opening in (None, closing):
        opening = wrapper.backend_tokenizer.encode("#", add_special_tokens=False).ids[0]
    marks = [
        {"id": mark, "ids": [at], "tokens": [wrapper.convert_ids_to_tokens(at)]}
        for mark, at in (("open", opening), ("close", closing))
    ]
    return TemplateProcessing("open $A close", "open $A close $B close", marks)


def _lacking_package(name: str, error: UserError) -> UserError | None:
    said = str(error.__cause__).lower()
    for package in _TOKENIZER_PACKAGES:
        if package in said and not importlib.util.find_spec(package):
            return UserError(f"model.encoder: the tokenizer of '{name}' needs a package: pip install {package}")
    return None


def _check_kind(choice: ModelConfig, config: Any) -> None:
    """Refuses other decoders. It tests a random one-layer model, so that no large weights are downloaded first."""
    if config.is_encoder_decoder:
        raise UserError(f"model.encoder: '{choice.encoder}' is an encoder-decoder, not a BERT-like encoder.")
    if config.model_type in DECODERS:
        return
    if config.model_type in PACKABLE and not any(getattr(config, key, 0) for key in ("is_decoder", "is_causal")):
        return  # known encoders skip the test, because importing their code takes seconds
    reads_ahead = True
    with suppress(Exception), torch.random.fork_rng([]):  # if this fails, load_weights tests the real model
        small = copy.deepcopy(config)
        small.num_hidden_layers, small.vocab_size, small.pad_token_id = 1, 8, 0
        trusted = choice.trust_remote_code
        model = transformers.AutoModel.from_config(small, dtype=torch.float32, trust_remote_code=trusted)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.1)  # some models initialise a branch to zero
        reads_ahead = _reads_ahead(model)
    if not reads_ahead:
        raise _decoder(choice)


@torch.no_grad()
def _reads_ahead(model: Any) -> bool:
    """Whether the first token's vector depends on the tokens after it."""
    texts = (torch.tensor([[4, word, word, 7]]) for word in (5, 6))
    one, other = (model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids))[0][0, 0] for ids in texts)
    return not (one - other).norm() <= 1e-6 * one.norm()


def _decoder(choice: ModelConfig) -> UserError:
    return UserError(
        f"model.encoder: '{choice.encoder}' is a decoder, whose first token sees none of the text. "
        "Choose a BERT-like encoder, which reads in both directions, or a decoder of the Llama or Qwen families."
    )


def saved_part(folder: Path, prefix: str) -> dict[str, np.ndarray]:
    with safe_open(folder / saved.WEIGHTS, "numpy") as file:
        return {key.removeprefix(prefix): file.get_tensor(key) for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118


def load_weights(encoder: Pretrained) -> tuple[dict[str, np.ndarray], str]:
    """The encoder's weights in float32, and the key of its word embeddings."""
    name, trusted = encoder.choice.encoder, encoder.choice.trust_remote_code
    if encoder.saved_in:
        with torch.device("meta"):
            key = embedding_key(transformers.AutoModel.from_config(encoder.config))
        weights = saved_part(encoder.saved_in, "encoder.")  # with the marks of shared tokens, if it has them
        return {name.removeprefix("model."): array for name, array in weights.items()}, key
    with _fetching(name, "has weights that cannot be loaded"):
        model, loading = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, revision=encoder.revision, trust_remote_code=trusted
        )
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise UserError(f"model.encoder: '{name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
    with _fetching(name, "cannot read a text"):
        reads_ahead = _reads_ahead(model)
    if not reads_ahead and encoder.config.model_type not in DECODERS:
        raise _decoder(encoder.choice)
    return {key: value.numpy() for key, value in model.state_dict().items()}, embedding_key(model)
