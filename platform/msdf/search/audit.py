"""`msdf audit`: the rows whose labels are most likely wrong, by three quick models that did not train on them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from msdf.marks import shown
from msdf.search.plan import Plan
from msdf.tasks.baseline import out_of_fold, predict_baseline
from msdf.training.distributed import DistributedContext, device_for, keeping_random_state
from msdf.training.learner import Learner
from msdf.training.warm_start import fit_probe, probe_rows

_NEIGHBOURS, _SHARPNESS, _MOST_NEIGHBOURS_SOUGHT = 30, 10, 50_000


def audit(plan: Plan) -> list[dict[str, Any]]:
    """Every row of the train file that has a text and a label, the most doubtful first."""
    corpus, job = plan.tokenized.corpus, plan.searcher.first
    task, folds, labels, places = corpus.task, corpus.folds, corpus.train.labels, corpus.train.places
    assert folds is not None and labels is not None and places is not None
    device = device_for(job)
    with keeping_random_state(device):
        means = Learner(job, plan.tokenized.of(job.model).inputs(), DistributedContext(device)).means("train")
    loss, targets = task.loss(labels, job.train, torch.device("cpu")), torch.tensor(labels)
    directions = torch.nn.functional.normalize(means - means.mean(0))

    def by_probe(rest: np.ndarray, held: np.ndarray) -> np.ndarray:
        rest = probe_rows(rest, task.outputs)
        probe = fit_probe((means[rest], targets[rest]), (means[held], targets[held]), task.outputs, loss, lambda: None)
        return task.predictions(probe(means[held]).detach()).numpy()

    def by_neighbours(rest: np.ndarray, held: np.ndarray) -> np.ndarray:
        rest = np.random.default_rng(0).permutation(rest)[:_MOST_NEIGHBOURS_SOUGHT]
        known, theirs = directions[rest], torch.tensor(task.ideal(labels[rest])[:, : task.outputs]).double()
        nearest = ((part @ known.T).topk(min(_NEIGHBOURS, len(rest))) for part in directions[held].split(1024))
        votes = (((_SHARPNESS * alike).softmax(1)[..., None] * theirs[rows]).sum(1) for alike, rows in nearest)
        return torch.cat(list(votes)).numpy()

    by_words = predict_baseline(replace(corpus, test=None))["validation"][:, : task.outputs]
    mean = (by_words + out_of_fold(folds, by_probe) + out_of_fold(folds, by_neighbours)) / 3
    predictions = task.decided(labels, {"validation": mean})["validation"]
    doubts = task.row_losses(labels, predictions)
    given, suggested = (next(iter(task.answers(each).values())) for each in (task.ideal(labels), predictions))
    texts = corpus.train.texts.to_pylist()
    return [
        {"row": int(places[row]), "label": given[row], "suggested": suggested[row], "loss": float(doubts[row])}
        | {"text": shown(texts[row])}
        for row in np.argsort(-doubts, kind="stable").tolist()
        if places[row]
    ]
