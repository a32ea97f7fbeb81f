"""Fills in what a job leaves open, from the encoder and the data, and refuses what cannot be built."""

import numpy as np

from msdf.config.base import Settings
from msdf.config.schema import Job, ModelConfig
from msdf.config.validation import applicable, make_job
from msdf.errors import UserError, nearest
from msdf.search.materials import Tokenized, TokenizedData

_COVERED, LONGEST_BY_DEFAULT = 0.99, 256
_LAYERS_NEEDED = {"second_to_last": 2, "sum_last_four": 4, "concat_last_four": 4}


def resolve(settings: Settings, tokenized: TokenizedData) -> Job:
    job = make_job(applicable(settings))
    data = tokenized.of(job.model)
    defaults = job.model.options.defaults_for(data.encoder.config)
    defaults |= {
        "train.fusion_lr": job.train.head_lr or defaults["train.head_lr"],
        "train.max_length": min(data.length_covering(_COVERED), LONGEST_BY_DEFAULT),
        "train.seed": job.seed,
        "train.rare_class": None if job.train.imbalance is None else _rarest(data),
    }
    job = make_job({key: defaults.get(key) if value is None else value for key, value in job.settings().items()})
    _check_fit(job, data)
    return job


def head_width(model: ModelConfig, data: Tokenized) -> int:
    """The width of the vectors that the head reads."""
    layers = 4 if model.layers == "concat_last_four" else 1
    return model.options.input_width(layers * data.encoder.config.hidden_size)


def _training_counts(data: Tokenized) -> dict[str, int]:
    assert data.corpus.train.labels is not None
    counts = np.bincount(data.corpus.train.labels).tolist()
    return {label: count for label, count in zip(data.corpus.labels, counts, strict=False) if count}


def _rarest(data: Tokenized) -> str:
    counts = _training_counts(data)
    return min(counts, key=counts.__getitem__)


def _check_fit(job: Job, data: Tokenized) -> None:
    model, train, encoder = job.model, job.train, data.encoder
    depth = 0 if model.from_scratch else encoder.config.num_hidden_layers
    if model.from_scratch and (model.layers != "last" or train.frozen_layers):
        raise UserError(f"{model.arch} is trained from scratch, so model.layers and train.frozen_layers do not apply.")
    if depth < (needed := _LAYERS_NEEDED.get(model.layers, 0)):
        raise UserError(f"model.layers={model.layers} needs {needed} layers, but {model.encoder} has {depth}.")
    if train.frozen_layers > depth:
        raise UserError(f"train.frozen_layers is {train.frozen_layers}, but {model.encoder} has {depth} layers.")
    if (train.max_length or 0) > encoder.max_length:
        raise UserError(f"train.max_length is {train.max_length}, but {model.encoder} takes {encoder.max_length}.")
    model.options.check_fit(head_width(model, data))
    if train.rare_class is not None and train.rare_class not in (counts := _training_counts(data)):
        raise UserError(
            f"train.rare_class: no training row is '{train.rare_class}'.{nearest(train.rare_class, counts)}"
        )
