"""Makes and saves a study's model: the winner's weights, or their average with other trials' and with a refit."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from msdf.config.schema import Job, make_job, nest
from msdf.config.secrets import public
from msdf.runtime.process import heed
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.trial_job import NOISE_ROWS
from msdf.search.view import Trial, prediction_path
from msdf.serving.saved import CARD, Card, read_card, save_model
from msdf.tasks.task import Scores
from msdf.training.distributed import best_device
from msdf.training.finishing import Finisher, Weights, mean_of


def save_winner(
    plan: Plan,
    folder: StudyFolder,
    winner: Trial,
    trials: list[Trial],
    refits: bool,
    say: Callable[[str], None],
    stop: threading.Event,
) -> Card:
    """A model that is there already stays, unless the search or its settings now call for another."""
    # A trial's weights may be gone, if search.average was lower when it ran.
    alike = [trial.number for trial in plan.searcher.to_average(trials) if folder.weights(trial.number).exists()]
    tried = {"average": alike if len(alike) > 1 else [], "refit": refits}
    if (folder.model / CARD).exists() and (card := read_card(folder.model)).trial == winner.number:
        same_refit = plan.job.search.refit is None or card.tried.get("refit", False) == refits
        if same_refit and card.tried.get("average", []) == tried["average"]:
            return card
    shared = {key: value for key, value in public(plan.job.settings()).items() if not key.startswith("model.")}
    job = make_job(shared | winner.settings)
    device = torch.device("cpu") if job.resources.gpus_per_worker == 0 else best_device()
    finisher = Finisher(job, plan.tokenized.of(job.model).inputs(), device, partial(heed, stop))
    weights, average, refit = load_file(folder.weights(winner.number)), None, False

    def holds_up(scores: Scores | None) -> bool:
        """The winner's score is the luckiest of several, so another model need only come close to it."""
        corpus, metric = plan.tokenized.corpus, job.search.metric
        least = winner.merit(metric) - NOISE_ROWS / len(corpus.validation)
        return scores is not None and corpus.task.merit(metric, scores[metric]) > least

    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the caller's, in Python
        if len(alike) > 1:
            mean, scores = finisher.calibrated(mean_of(load_file(folder.weights(number)) for number in alike))
            if holds_up(scores):
                weights, average = mean, {"trials": alike, "validation": scores}
        if refits:
            say(f"Training trial {winner.number} again, with the validation rows.")
            refitted = finisher.refitted(weights, winner.best_epoch or 0)
            if refit := holds_up(finisher.calibrated(refitted)[1]):  # on rows that it has seen, so only a check
                weights = refitted
    if plan.searcher.kind == "tune":
        prediction_path(folder.out, winner.number, "test").unlink(missing_ok=True)  # an earlier model's
    _save(plan, folder, job, weights, trial=winner.number, average=average, refit=refit, tried=tried)
    return read_card(folder.model)


def _save(plan: Plan, folder: StudyFolder, job: Job, weights: Weights, **source: Any) -> None:
    view, corpus = plan.tokenized.of(job.model), plan.tokenized.corpus
    encoder_spec = view.encoder.spec
    # The trial held only the embeddings of the data's own tokens. The rest are as they began.
    if job.model.from_scratch:
        key = "encoder.embeddings.weight"
        whole = np.zeros((encoder_spec.vocabulary_size, weights[key].shape[1]), np.float32)
    else:
        pretrained, name = view.weights
        key, whole = f"encoder.model.{name}", pretrained[name].copy()
    whole[view.tokens_in_use] = weights[key]
    card = Card(
        labels=corpus.labels,
        job=nest(job.settings()),
        encoder_config=encoder_spec.config,
        encoder_revision=view.encoder.revision,
        vocabulary_size=encoder_spec.vocabulary_size,
        text_columns=corpus.report.text_columns,
        label_column=corpus.report.label_column,
        label_names=corpus.report.label_names,
        task=corpus.task.saved(),
        **source,
    )
    save_model(
        folder.model, card, weights | {key: whole}, view.encoder.tokenizer, plan.head_sources.get(job.model.arch)
    )
