"""Fills in what a job leaves open, from the encoder and the data, and refuses what cannot be built."""

from msdf.config.schema import Job, ModelConfig, make_job
from msdf.errors import UserError
from msdf.search.tokenized import EncoderView, TokenizedData

_COVERED, LONGEST_BY_DEFAULT = 0.99, 256
_LAYERS_NEEDED = {"second_to_last": 2, "sum_last_four": 4, "concat_last_four": 4}


def trial_job(job: Job, tokenized: TokenizedData) -> Job:
    """The complete job of one trial. Every trial of `train`, `tune` and `ablate` comes from here."""
    view = tokenized.of(job.model)
    assert view.corpus.train.labels is not None
    defaults = job.model.options.defaults_for(view.encoder.config)
    defaults |= {
        "train.fusion_lr": job.train.head_lr or defaults["train.head_lr"],
        "train.max_length": min(view.length_covering(_COVERED), LONGEST_BY_DEFAULT),
        "train.seed": job.seed,
        **view.corpus.task.train_defaults(view.corpus.train.labels, job.train),
    }
    job = make_job({key: defaults.get(key) if value is None else value for key, value in job.settings().items()})
    _check_fit(job, view)
    return job


def head_width(model: ModelConfig, view: EncoderView) -> int:
    """The width of the vectors that the head reads."""
    layers = 4 if model.layers == "concat_last_four" else 1
    return model.options.input_width(layers * view.encoder.config.hidden_size)


def _check_fit(job: Job, view: EncoderView) -> None:
    model, train, encoder = job.model, job.train, view.encoder
    depth = 0 if model.from_scratch else encoder.config.num_hidden_layers
    if model.from_scratch and (model.layers != "last" or train.frozen_layers):
        raise UserError(f"{model.arch} is trained from scratch, so model.layers and train.frozen_layers do not apply.")
    if depth < (needed := _LAYERS_NEEDED.get(model.layers, 0)):
        raise UserError(f"model.layers={model.layers} needs {needed} layers, but {model.encoder} has {depth}.")
    if train.frozen_layers > depth:
        raise UserError(f"train.frozen_layers is {train.frozen_layers}, but {model.encoder} has {depth} layers.")
    if (train.max_length or 0) > encoder.max_length:
        raise UserError(f"train.max_length is {train.max_length}, but {model.encoder} takes {encoder.max_length}.")
    model.options.check_fit(head_width(model, view))
