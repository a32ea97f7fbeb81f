"""The contract that every head must keep, as a check that needs neither the hub nor pytest."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from msdf import plugins
from msdf.config.schema import ModelConfig, flatten, make_job
from msdf.errors import first_line
from msdf.models.classifier import Classifier
from msdf.models.heads.base import Head, head_class
from msdf.models.pretrained import EncoderSpec, load_weights, open_encoder
from msdf.models.saved import Card, save_model
from msdf.serving.predictor import Predictor

_CLASSES, _STEPS, _TOLERANCE = 3, 3, 1e-4
# Every text lies between an opening and a closing token.
_EMPTY, _ONE_TOKEN = 2, 3
_LENGTHS = (9, _EMPTY, 37, _ONE_TOKEN, 9, 20, 5)

_Texts = list[np.ndarray]


class BrokenContract(AssertionError):
    """A head does something that would spoil a study or a saved model."""


def check_head(arch: str, **options: Any) -> None:
    """Raise BrokenContract unless the head keeps the contract.

    `arch` and `options` are a job's `model.*` keys. Without `encoder`, a tiny BERT with random weights is used.
    """
    with torch.random.fork_rng([]):
        choice = _choose(arch, options)
        if not issubclass(head_class(arch), Head):
            raise BrokenContract(f"{arch} must be a subclass of msdf.Head.")
        spec, config = _named_encoder(choice) if "encoder" in options else _tiny_encoder()
        defaults = {key.removeprefix("model."): value for key, value in choice.options.defaults_for(config).items()}
        left_open = {key: value for key, value in defaults.items() if getattr(choice.options, key, 0) is None}
        choice = _choose(arch, options | left_open)

        random, size = np.random.default_rng(0), spec.vocabulary_size
        words = np.setdiff1d(np.arange(size // 2, size), [spec.config.get("pad_token_id") or 0])
        texts = [random.choice(words, length) for length in _LENGTHS]
        with _trying("when it is built"):
            packed, plain = (Classifier(spec, choice, _CLASSES, packs, seed=1) for packs in (True, False))
        for model in (packed, plain):
            _check_gradients(model, texts)
            _check_small_batches(model, texts)
            _perturb(model)
            _check_independence(model, texts)
        _check_signals(plain)
        with _trying("when it is given weights"):
            packed.load_state_dict(plain.state_dict())
        _check_alike(
            _logits(packed, texts),
            _logits(plain, texts),
            "The logits differ between the packed and the plain encoder",
            "If first_token_only is set, read tokens.first alone. Keep all learned state in parameters and buffers.",
        )
        _check_saving(plain, spec, choice, texts)


def _choose(arch: str, options: dict[str, Any]) -> ModelConfig:
    return make_job(flatten({"model": {"arch": arch, **options}})).model


def _named_encoder(choice: ModelConfig) -> tuple[EncoderSpec, transformers.PreTrainedConfig]:
    encoder = open_encoder(choice)
    return replace(encoder.spec, weights=load_weights(encoder)[0]), encoder.config


def _tiny_encoder() -> tuple[EncoderSpec, transformers.PreTrainedConfig]:
    size = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model("bert", vocab_size=64, initializer_range=0.1, **size)
    torch.manual_seed(0)
    weights = {name: value.numpy() for name, value in transformers.AutoModel.from_config(config).state_dict().items()}
    return EncoderSpec(config.to_dict(), config.vocab_size, weights), config


@contextmanager
def _trying(case: str) -> Iterator[None]:
    try:
        yield
    except BrokenContract:
        raise
    except Exception as error:  # the user's code may raise anything
        raise BrokenContract(f"The head fails {case}: {type(error).__name__}: {first_line(error)}") from error


def _run(model: Classifier, texts: _Texts, case: str) -> Tensor:
    with _trying(case):
        logits = model(np.concatenate(texts), np.array([len(text) for text in texts]))
    if logits.shape != (len(texts), _CLASSES):
        raise BrokenContract(
            f"The logits {case} have the shape {list(logits.shape)}, not [texts, classes], {[len(texts), _CLASSES]}."
        )
    if not logits.isfinite().all():
        raise BrokenContract(f"The logits {case} are not finite. Look for a division by zero, or a softmax of nothing.")
    return logits


@torch.no_grad()
def _logits(model: Classifier, texts: _Texts) -> Tensor:
    return _run(model.eval(), texts, "in evaluation").cpu()


def _check_gradients(model: Classifier, texts: _Texts) -> None:
    watched = {name: value for name, value in model.head.named_parameters() if value.requires_grad}
    watched["the encoder"] = model.encoder.get_parameter(model.encoder.embedding_key)
    optimizer, idle = torch.optim.AdamW(model.train().parameters(), 1e-3), set(watched)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        logits = _run(model, texts, "on a batch that holds an empty and a one-token text")
        with _trying("in the backward pass"):
            torch.nn.functional.cross_entropy(logits, torch.arange(len(texts)) % _CLASSES).backward()
        gradients = {name: value.grad for name, value in watched.items() if value.grad is not None}
        if wild := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
            raise BrokenContract(f"The gradient of {', '.join(wild)} is not finite. Look for a root or a log of zero.")
        idle -= {name for name, gradient in gradients.items() if gradient.any()}
        optimizer.step()
    if idle:
        raise BrokenContract(
            f"No gradient reaches {', '.join(sorted(idle))} in {_STEPS} steps. It is unused, detached or without "
            "effect, as is a bias that shifts all of a softmax's inputs. Use it, or remove it."
        )


@torch.no_grad()
def _check_small_batches(model: Classifier, texts: _Texts) -> None:
    cases = {"a batch of one": _LENGTHS[0], "a one-token text": _ONE_TOKEN, "an empty text": _EMPTY}
    for case, length in cases.items():
        for mode in ("training", "evaluation"):
            _run(model.train(mode == "training"), [texts[0][:length]], f"on {case} in {mode}")


@torch.no_grad()
def _perturb(model: Classifier) -> None:
    """Adds noise to the weights, because a gate that starts at zero would hide a fault behind it."""
    for value in [*model.head.parameters(), model.encoder.get_parameter(model.encoder.embedding_key)]:
        value.add_(torch.randn_like(value), alpha=0.5 / math.sqrt(value[0].numel()) if value.dim() > 1 else 0.1)


def _check_alike(found: Tensor, expected: Tensor, problem: str, advice: str) -> None:
    if not (gap := (found - expected).abs().max().item()) <= _TOLERANCE * max(expected.abs().max().item(), 1):
        raise BrokenContract(f"{problem}, by up to {gap:.2g}. {advice}")


def _check_independence(model: Classifier, texts: _Texts) -> None:
    together = _logits(model, texts)
    _check_alike(
        _logits(model, texts),
        together,
        "Two evaluations of one batch give different logits",
        "Use nn.Dropout, which is off in evaluation, and keep no state between batches.",
    )
    alone = torch.cat([_logits(model, [text]) for text in texts])
    unpadded = [index for index, length in enumerate(_LENGTHS) if length == _LENGTHS[0]]
    _check_alike(
        _logits(model, [texts[index] for index in unpadded]),
        alone[unpadded],
        "A text's logits depend on the other texts in its batch",
        "Nothing may pool, normalise or attend across texts; check batch_first and each dim.",
    )
    _check_alike(
        together,
        alone,
        "A text's logits depend on padding",
        "Leave padded places out with tokens.mask, or use tokens.mean(), tokens.max() and tokens.last.",
    )


def _check_signals(model: Classifier) -> None:
    with _trying("in signals()"):
        signals = model.head.signals()
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in signals.values()):
            raise BrokenContract(f"signals() must give finite Python numbers by name, not {signals}.")


def _check_saving(model: Classifier, spec: EncoderSpec, choice: ModelConfig, texts: _Texts) -> None:
    job = {"model": choice.model_dump(mode="json"), "train": {"max_length": max(_LENGTHS)}}
    card = Card(list(map(str, range(_CLASSES))), job, 0, spec.config, "", spec.vocabulary_size, [], "", {})
    with _trying("when it is saved and loaded"), tempfile.TemporaryDirectory() as scratch:
        weights = {name: value.numpy() for name, value in model.state_dict().items()}
        source = plugins.source_of(choice.arch) if plugins.is_plugin(choice.arch) else None
        save_model(Path(scratch, "model"), card, weights, Tokenizer(WordLevel({}, "")), source)
        loaded = Predictor(Path(scratch), trust_code=True).model
    _check_alike(
        _logits(loaded, texts),
        _logits(model, texts),
        "The logits change when the model is saved and loaded",
        "Keep layers in nn.ModuleList, not a list, and random tensors in nn.Parameter or nn.Buffer.",
    )
