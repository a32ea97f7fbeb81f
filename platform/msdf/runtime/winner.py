"""Makes and saves a study's model: the winner's weights, or their average with other trials' and with a refit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

from msdf.config.schema import Job, make_job, nest
from msdf.config.secrets import public, redact
from msdf.errors import first_line
from msdf.runtime.process import heed
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.view import Trial, prediction_path
from msdf.serving.saved import CARD, Card, read_card, save_model
from msdf.tasks.task import Scores, noise_margin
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
    shapes = _shapes(folder.weights(winner.number))
    alike = [
        t.number for t in plan.searcher.to_average(trials) if shapes and _shapes(folder.weights(t.number)) == shapes
    ]
    tried = {"average": alike if len(alike) > 1 else [], "refit": refits}
    if (folder.model / CARD).exists() and (card := read_card(folder.model)).trial == winner.number:
        same_refit = plan.job.search.refit is None or card.tried.get("refit", False) == refits
        if same_refit and card.tried.get("average", []) == tried["average"]:
            return card
    shared = {key: value for key, value in public(plan.job.settings()).items() if not key.startswith("model.")}
    job = make_job(shared | plan.searcher.present_settings(winner))
    device = torch.device("cpu") if job.resources.gpus_per_worker == 0 else best_device()
    finisher = Finisher(job, plan.tokenized.of(job.model).inputs(), device, partial(heed, stop))
    weights, average, refit = load_file(folder.weights(winner.number)), None, False

    def holds_up(scores: Scores | None) -> bool:
        """The winner's score is the luckiest of several, so another model need only come close to it."""
        corpus, metric = plan.tokenized.corpus, job.search.metric
        least = winner.merit(metric) - noise_margin(len(corpus.validation)) * corpus.task.unit(metric)
        return scores is not None and corpus.task.merit(metric, scores[metric]) > least

    @contextmanager
    def trying(step: str) -> Iterator[None]:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the caller's, in Python
                yield
        except Exception as error:  # such as a lack of memory, which must not cost the study its model
            say(f"The {step} is left out, as it failed: {type(error).__name__}: {redact(first_line(error))}")

    if len(alike) > 1:
        with trying("average"):
            mean, scores = finisher.calibrated(mean_of(load_file(folder.weights(number)) for number in alike))
            if holds_up(scores):
                weights, average = mean, {"trials": alike, "validation": scores}
    if refits:
        say(f"Training trial {winner.number} again, with the validation rows.")
        with trying("refit"):
            refitted = finisher.refitted(weights, winner.best_epoch or 0)
            if refit := holds_up(finisher.calibrated(refitted)[1]):  # on rows that it has seen, so only a check
                weights = refitted
    if plan.searcher.kind == "tune":
        prediction_path(folder.out, winner.number, "test").unlink(missing_ok=True)  # an earlier model's
    _save(plan, folder, job, weights, trial=winner.number, average=average, refit=refit, tried=tried)
    return read_card(folder.model)


def _shapes(path: Path) -> dict[str, list[int]]:
    """Empty if the weights are gone, as when search.average was lower at the time."""
    if not path.exists():
        return {}
    with safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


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
