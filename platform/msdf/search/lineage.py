"""What a study takes from an earlier one: a saved model's settings and training texts, or a search's trials."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from msdf.config.request import FIRST_READING, WHOLE_FILE, Request
from msdf.config.schema import flatten, make_job
from msdf.data.corpus import load_corpus
from msdf.data.duplicates import text_digests
from msdf.environment import lasting_directory
from msdf.errors import UserError, within
from msdf.models import saved
from msdf.models.heads.options import BUILT_IN
from msdf.search.folder import StudyFolder
from msdf.search.snapshot import snapshot
from msdf.search.storage import read_trials

_NOT_INHERITED = ("encoder", "revision", "trust_remote_code", "dropout", "mark_shared_tokens")
_MOST_TRIALS = 100


def inheriting(request: Request) -> Request:
    """Where `model.encoder` is a saved model, its head's settings are the defaults, so that its weights fit."""
    if not (folder := saved.model_in(Path(request.job.model.encoder))):
        return request
    model = saved.read_card(folder).job["model"]
    if model["arch"] not in BUILT_IN or request.given.get("model.arch", model["arch"]) != model["arch"]:
        return request
    kept = {key: value for key, value in model.items() if key not in _NOT_INHERITED and value != "second_to_last"}
    return replace(request, written=flatten({"model": kept}) | request.written)


def seen_by(folder: Path) -> np.ndarray:
    """The digests of the texts that a saved model has learnt from."""
    if (folder / saved.SEEN).exists():
        with saved.reading(folder, saved.SEEN) as path:
            return np.load(path)
    card, study = saved.read_card(folder), StudyFolder(folder.absolute().parent)
    unknown = f"Cannot tell which rows the model in '{folder}' trained on"
    if card.is_exported:
        raise UserError(f"{unknown}, as it is exported. Give its study.")
    reading = ({} if "same_text" in card.job["data"] else FIRST_READING) | {"data.long_columns": "start"}
    job = make_job(reading | flatten({"seed": card.job["seed"], "data": card.job["data"]}))
    with within(f"{unknown}: it has no {saved.SEEN}"):
        if not os.path.exists(job.data.train or ""):
            raise UserError(f"its data, '{job.data.train}', is gone.")
        corpus = load_corpus(job.data, job.seed)
        if study.header_path.is_file() and study.header()["identity"]["the data"] == corpus.fingerprint:
            learnt = [corpus.train, *[corpus.validation] * card.refit]
        else:  # the file may have grown, and would then be split otherwise
            learnt = [load_corpus(job.data.model_copy(update=WHOLE_FILE), job.seed).train]
    return np.concatenate([text_digests(split.texts) for split in learnt])


def earlier_trials(out: str) -> list[dict[str, Any]]:
    """A study's trials, the winner first. Each has its `params`, and its `rank` from 0 to 1 unless it was pruned."""
    folder = StudyFolder(lasting_directory() / out)
    with within("search.start_from"):
        view = snapshot(folder, read_trials(folder.record))
        if view.winner is None:
            raise UserError(f"the study in '{out}' has no complete trial.")
    tried = [trial for trial in view.trials if trial.is_sampled and view.kind == "tune"][-_MOST_TRIALS:]
    others = [trial for trial in tried if not trial.params.items() <= view.winner.settings.items()]
    complete = sorted((t for t in others if t.state == "complete"), key=lambda trial: -trial.merit(view.job.metric))
    return [
        {"params": view.winner.settings, "rank": 1.0},
        *({"params": t.params, "rank": 1 - place / len(complete)} for place, t in enumerate(complete, 1)),
        *({"params": trial.params, "rank": None} for trial in others if trial.state == "pruned"),
    ]
