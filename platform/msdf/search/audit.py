"""`msdf audit`: the rows whose labels are most likely wrong, by two linear models that did not train on them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from msdf.marks import shown
from msdf.search.plan import Plan
from msdf.tasks.baseline import out_of_fold, predict_baseline
from msdf.training.distributed import DistributedContext, device_for
from msdf.training.learner import Learner
from msdf.training.warm_start import fit_probe, probe_rows


def audit(plan: Plan) -> list[dict[str, Any]]:
    """Every row of the train file that has a text and a label, the most doubtful first."""
    corpus, job = plan.tokenized.corpus, plan.searcher.first
    task, folds, labels, places = corpus.task, corpus.folds, corpus.train.labels, corpus.train.places
    assert folds is not None and labels is not None and places is not None
    device = device_for(job)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        means = Learner(job, plan.tokenized.of(job.model).inputs(), DistributedContext(device)).means("train")
    loss, targets = task.loss(labels, job.train, torch.device("cpu")), torch.tensor(labels)

    def by_probe(rest: np.ndarray, held: np.ndarray) -> np.ndarray:
        rest = probe_rows(rest, task.outputs)
        probe = fit_probe((means[rest], targets[rest]), (means[held], targets[held]), task.outputs, loss, lambda: None)
        return task.predictions(probe(means[held]).detach()).numpy()

    by_words = predict_baseline(replace(corpus, test=None))["validation"][:, : task.outputs]
    predictions = task.decided(labels, {"validation": (by_words + out_of_fold(folds, by_probe)) / 2})["validation"]
    doubts = task.row_losses(labels, predictions)
    given, suggested = (next(iter(task.answers(each).values())) for each in (task.ideal(labels), predictions))
    texts = corpus.train.texts.to_pylist()
    return [
        {"row": int(places[row]), "label": given[row], "suggested": suggested[row], "loss": float(doubts[row])}
        | {"text": shown(texts[row])}
        for row in np.argsort(-doubts, kind="stable").tolist()
        if places[row]
    ]
