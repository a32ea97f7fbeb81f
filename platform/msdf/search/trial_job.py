"""Fills in what a job leaves open, from the encoder and the data, and refuses what cannot be built."""

import math

from msdf.config.base import Settings
from msdf.config.schema import Job, ModelConfig, make_job
from msdf.data.corpus import Corpus
from msdf.errors import UserError
from msdf.models.heads.options import PRETRAINED_ONLY
from msdf.search.tokenized import EncoderView, TokenizedData
from msdf.tasks.task import NOISE_ROWS

_COVERED, LONGEST_BY_DEFAULT = 0.99, 256
_FEW, _SMALL, _PLENTY = 50, 500, 4000  # training rows for each class
_LORA_RATE = 1e-3  # adapters start at zero, and need far more than the weights that they stand for
_LONG = 32  # tokens of the median text
_MANY_CLASSES, _MOST_EPOCHS = 8, 12
_LAYERS_NEEDED = {"second_to_last": 2, "sum_last_four": 4, "concat_last_four": 4}


def trial_job(job: Job, tokenized: TokenizedData, is_variant: bool = False) -> Job:
    """The complete job of one trial. Every trial of `train`, `tune` and `ablate` comes from here."""
    view = tokenized.of(job.model)
    assert view.corpus.train.labels is not None
    defaults = job.model.options.defaults_for(view.encoder.config)
    if tokenized.origin.recipes > 1:
        defaults |= _for_the_data(job, view, defaults, is_variant)
    if job.train.lora_rank:
        defaults["train.lr"] = max(defaults["train.lr"], _LORA_RATE)
    defaults |= {
        "model.temperature_scaling": True,
        "model.mark_shared_tokens": view.corpus.paired and not job.model.from_scratch and view.encoder.takes_marks,
        "train.fusion_lr": job.train.head_lr or defaults["train.head_lr"],
        "train.max_length": min(view.length_covering(_COVERED), LONGEST_BY_DEFAULT),
        "train.epoch_margin": 0 if job.train.patience else NOISE_ROWS,
        "train.seed": job.seed,
        **view.corpus.task.train_defaults(view.corpus.train.labels, job.train),
    }
    job = make_job({key: defaults.get(key) if value is None else value for key, value in job.settings().items()})
    _check_fit(job, view)
    if job.train.long_texts != "start":
        view.read_whole()
    return job


def is_small_data(corpus: Corpus) -> bool:
    return len(corpus.train) < _SMALL * corpus.task.outputs


def _for_the_data(job: Job, view: EncoderView, defaults: Settings, is_variant: bool) -> Settings:
    """Few rows, or many classes, need a warm start and more steps. docs/models.md has the measurements."""
    options, rows, classes = job.model.options, job.train.rows or view.corpus.fitted_rows, view.corpus.task.outputs
    is_small, recipe = rows < _SMALL * classes, options.recipe(view.encoder.layer_parameters)
    has_plenty = rows >= _PLENTY * max(classes, 2) and not job.train.lora_rank
    least = recipe.epochs_on_plenty if has_plenty and recipe.epochs_on_plenty else defaults["train.epochs"]
    is_slow, has_words_to_spare = is_small and recipe.is_tiny, view.length_covering(0.5) >= _LONG
    probe = job.model.linear_probe
    if probe is None:  # Elsewhere a random head learns in time, and leaves the encoder more to learn.
        probe = options.wants_probe and (is_slow or (is_small and classes >= _MANY_CLASSES) or rows < _FEW * classes)
    # Neither the batch size nor the probe changes a variant's epochs, which would confound its ablation.
    batches = (16 + (view.corpus.task.batches_an_output + 3 * is_slow) * classes) * (
        1 if probe and not is_variant else 2
    )
    epochs = min(round(batches / math.ceil(rows / 32)), _MOST_EPOCHS)
    return {
        "model.linear_probe": probe,
        "train.epochs": max(least, epochs),
        "train.lr": defaults["train.lr"] * (2.5 if is_slow else 1),
        "train.token_dropout": 0.2 if recipe.is_tiny and has_words_to_spare and not is_small else 0.0,
    }


def head_width(model: ModelConfig, view: EncoderView) -> int:
    """The width of the vectors that the head reads."""
    layers = 4 if model.layers == "concat_last_four" else 1
    return model.options.input_width(layers * view.encoder.config.hidden_size)


def _check_fit(job: Job, view: EncoderView) -> None:
    model, train, encoder = job.model, job.train, view.encoder
    depth = 0 if model.from_scratch else encoder.config.num_hidden_layers
    if model.from_scratch and (model.layers != "last" or train.frozen_layers):
        raise UserError(f"{model.arch} is trained from scratch, so model.layers and train.frozen_layers do not apply.")
    for key in (*PRETRAINED_ONLY, "train.lora_rank"):
        if model.from_scratch and job.settings()[key]:
            raise UserError(f"{model.arch} is trained from scratch, so {key} does not apply.")
    if model.mark_shared_tokens and not view.corpus.paired:
        raise UserError("model.mark_shared_tokens is for pairs of texts, and data.pair is not set.")
    if (train.rows or 0) > view.corpus.fitted_rows:
        raise UserError(f"train.rows is {train.rows:,}, but there are {view.corpus.fitted_rows:,} to train on.")
    if view.corpus.paired and train.long_texts != "start":
        raise UserError("train.long_texts does not apply to pairs, whose longer text is cut first.")
    if depth < (needed := _LAYERS_NEEDED.get(model.layers, 0)):
        raise UserError(f"model.layers={model.layers} needs {needed} layers, but {model.encoder} has {depth}.")
    if train.frozen_layers > depth:
        raise UserError(f"train.frozen_layers is {train.frozen_layers}, but {model.encoder} has {depth} layers.")
    if (train.max_length or 0) > encoder.max_length:
        raise UserError(f"train.max_length is {train.max_length}, but {model.encoder} takes {encoder.max_length}.")
    model.options.check_fit(head_width(model, view))
