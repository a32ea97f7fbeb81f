"""From a trial's weights to the saved model, and back: a finished study holds them only once."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from msdf.config.schema import Job, make_job, nest
from msdf.data.duplicates import text_digests
from msdf.models import saved
from msdf.search.folder import StudyFolder
from msdf.search.lineage import seen_by
from msdf.search.plan import Plan
from msdf.search.searcher import Searcher
from msdf.search.view import Trial


def save_trained(plan: Plan, folder: Path, job: Job, weights: dict[str, np.ndarray], **source: Any) -> None:
    """`source` is the card's fields on where the weights come from."""
    view, corpus = plan.tokenized.of(job.model), plan.tokenized.corpus
    encoder_spec, key = view.encoder.spec, view.embeddings(job.model.from_scratch)
    # The trial held only the embeddings of the data's own tokens. The rest are as they began.
    if job.model.from_scratch:
        whole = np.zeros((encoder_spec.vocabulary_size, weights[key].shape[1]), np.float32)
    else:
        whole = view.weights[0][view.weights[1]].copy()
    whole[view.tokens_in_use] = weights[key]
    card = saved.Card(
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
    seen = [text_digests(split.texts) for split in (corpus.train, *[corpus.validation] * card.refit)]
    seen += [seen_by(view.encoder.saved_in)] if view.encoder.saved_in else []
    head = plan.head_sources.get(job.model.arch)
    saved.save_model(
        folder, card, weights | {key: whole}, view.encoder.tokenizer, head, np.unique(np.concatenate(seen))
    )


def trial_weights(folder: StudyFolder, searcher: Searcher, trial: Trial) -> dict[str, np.ndarray] | None:
    """None if they were not kept."""
    if folder.weights(trial.number).exists():
        return load_file(folder.weights(trial.number))
    card = saved.whole_card(folder.model)
    if not (card and card.is_plain and card.trial == trial.number):
        return None
    model, weights = make_job(searcher.present_settings(trial)).model, load_file(folder.model / saved.WEIGHTS)
    view = searcher.tokenized.of(model)
    return weights | {(key := view.embeddings(model.from_scratch)): weights[key][view.tokens_in_use]}
