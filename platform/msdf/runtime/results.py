"""What a study leaves behind: its model's test score, and summary.json."""

import io
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from msdf.analysis.finding import finding
from msdf.analysis.gains import gains_of
from msdf.analysis.verdicts import equivalence_margin, judge
from msdf.errors import UserError
from msdf.files import write_text
from msdf.models.saved import read_card
from msdf.runtime.process import heed
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.view import StudyView, Trial, prediction_path
from msdf.serving.files import strings, write_predictions
from msdf.serving.predictor import Predictor
from msdf.tasks.task import Scores


def _saved_trial(folder: StudyFolder) -> int | None:
    with suppress(UserError):  # a restored backup may hold half of one
        return read_card(folder.model).trial
    return None


def predict_test(plan: Plan, folder: StudyFolder, winner: Trial, stop: threading.Event) -> np.ndarray | None:
    """Through the saved model, after every choice is made. An ablation on validation leaves the test split sealed."""
    test, ablates = plan.tokenized.corpus.test, plan.searcher.kind == "ablate"
    if test is None or (ablates and test.labels is not None and plan.job.ablation.split != "test"):
        return None
    stored = prediction_path(folder.out, winner.number, "test")
    if stored.exists() and not ablates:
        return np.load(stored)

    model = Predictor(folder.model, trust_code=True, cpu_only=plan.job.resources.gpus_per_worker == 0)
    model.after_batch = partial(heed, stop)
    if test.labels is None:
        write_predictions(model, strings(test.texts), table := io.StringIO(), with_text=True)
        write_text(folder.out / "test_predictions.csv", table.getvalue())
        return None
    chances = model.predictions(strings(test.texts))
    if not ablates:  # whose verdicts rest on the workers' own predictions
        folder.save_predictions(winner.number, {"test": chances})
    return chances


def summarise(view: StudyView, test_chances: np.ndarray | None) -> dict[str, Any]:
    def unsealed(baseline: dict[str, Scores]) -> dict[str, Scores]:
        return {split: scores for split, scores in baseline.items() if split != "test" or test_chances is not None}

    states = Counter(trial.state for trial in view.every_trial)
    variants = judge(view) if view.kind == "ablate" else []
    summary: dict[str, Any] = {
        "status": view.status,
        "command": view.kind,
        "out": str(view.out),
        "finding": finding(view, variants),
        "metric": view.job.metric,
        "trials": {state: states[state] for state in ("complete", "pruned", "failed")},
        "best": view.winner and _best(view, view.winner, test_chances),
        "model_trial": _saved_trial(StudyFolder(view.out)),
        "gains": [vars(gain) for gain in gains_of(view)],
        "floor": unsealed(view.baseline),
        "frozen_encoder": unsealed(view.frozen),
        "data": view.data,
        "history": [_line(trial) for trial in view.every_trial],
    }
    if view.kind == "ablate":
        summary |= {"split": view.job.ablation.split, "margin": equivalence_margin(view), "variants": variants}
    return summary


def _best(view: StudyView, winner: Trial, test_chances: np.ndarray | None) -> dict[str, Any]:
    best: dict[str, Any] = {
        "trial": winner.number,
        "params": winner.settings if view.kind == "train" else winner.params,
        "settings": winner.settings,
        "epoch": winner.best_epoch,
        "validation": winner.validation,
        "average": view.average,
        "refit": view.refit,
        "test": None,
        "per_class": {},
    }
    if (chances := view.predictions(winner, "validation")) is not None:
        best["per_class"]["validation"] = view.task.per_class(view.rows["validation"].labels, chances)
    if test_chances is not None:
        test = view.task.evaluate(view.rows["test"].labels, test_chances, view.job.metric)
        best |= {"test": test["scores"], "test_interval": test["interval"]}
        best["per_class"]["test"] = test["per_class"]
    return best


def _line(trial: Trial) -> dict[str, Any]:
    fields = (
        "number",
        "state",
        "variant",
        "tuning",
        "confirms",
        "continues",
        "seed",
        "params",
        "validation",
        "seconds",
    )
    return {name: getattr(trial, name) for name in (*fields, "error")}
