"""What a study leaves behind: the winner's model, its test score, summary.json and the report."""

import io
import threading
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from msdf.analysis.finding import finding
from msdf.analysis.verdicts import judge
from msdf.config.schema import Job, make_job, nest
from msdf.config.secrets import public
from msdf.files import write_text
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.trial_job import NOISE_ROWS
from msdf.search.view import StudyView, Trial, prediction_path
from msdf.serving.predictor import Predictor, strings, write_predictions
from msdf.serving.saved import CARD, Card, read_card, save_model
from msdf.tasks.task import Scores
from msdf.training.distributed import DistributedContext, best_device
from msdf.training.learner import Learner


def _saved_trial(folder: StudyFolder) -> int | None:
    return read_card(folder.model).trial if (folder.model / CARD).exists() else None


def _heed(stop: threading.Event) -> None:
    if stop.is_set():
        raise KeyboardInterrupt


def save_winner(
    plan: Plan, folder: StudyFolder, winner: Trial, alike: list[Trial], stop: threading.Event
) -> dict[str, Any] | None:
    """Saves the winner, or the mean of the `alike` trials' weights. Of that it returns the trials and the scores."""
    numbers = [trial.number for trial in alike if folder.weights(trial.number).exists()]  # search.average may be new
    numbers = numbers if len(numbers) > 1 else []
    if _saved_trial(folder) != winner.number or read_card(folder.model).average.get("trials", []) != numbers:
        _save(plan, folder, winner, numbers, stop)
    average = read_card(folder.model).average
    return average if average.pop("kept", False) else None


def _average(
    plan: Plan, job: Job, folder: StudyFolder, numbers: list[int], stop: threading.Event
) -> tuple[dict[str, np.ndarray], Scores]:
    """The mean of those trials' weights, calibrated, and its scores on validation."""
    inputs = plan.tokenized.of(job.model).inputs()
    device = torch.device("cpu") if job.resources.gpus_per_worker == 0 else best_device()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        learner = Learner(job, inputs, DistributedContext(device), partial(_heed, stop))
    mean = learner.model.state_dict()
    for count, number in enumerate(numbers, 1):
        for name, array in load_file(folder.weights(number)).items():
            value = torch.from_numpy(array).to(device)
            mean[name].copy_(mean[name].lerp(value, 1 / count) if count > 1 and value.is_floating_point() else value)
    scores = inputs.task.score(inputs.labels["validation"], learner.calibrate()[0])
    return {name: value.cpu().numpy() for name, value in mean.items()}, scores


def _save(plan: Plan, folder: StudyFolder, winner: Trial, averaged: list[int], stop: threading.Event) -> None:
    shared = {key: value for key, value in public(plan.job.settings()).items() if not key.startswith("model.")}
    job = make_job(shared | winner.settings)
    view, corpus, metric = plan.tokenized.of(job.model), plan.tokenized.corpus, job.search.metric
    weights, encoder_spec, average = load_file(folder.weights(winner.number)), view.encoder.spec, {}
    if averaged:
        mean, scores = _average(plan, job, folder, averaged, stop)
        # The winner's score is the luckiest of several, so the mean need only come close to it.
        kept = winner.merit(metric) - corpus.task.merit(metric, scores[metric]) < NOISE_ROWS / len(corpus.validation)
        weights, average = mean if kept else weights, {"trials": averaged, "validation": scores, "kept": kept}
    if plan.searcher.kind == "tune":
        prediction_path(folder.out, winner.number, "test").unlink(missing_ok=True)  # an earlier model's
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
        trial=winner.number,
        encoder_config=encoder_spec.config,
        encoder_revision=view.encoder.revision,
        vocabulary_size=encoder_spec.vocabulary_size,
        text_columns=corpus.report.text_columns,
        label_column=corpus.report.label_column,
        label_names=corpus.report.label_names,
        task=corpus.task.saved(),
        average=average,
    )
    save_model(
        folder.model, card, weights | {key: whole}, view.encoder.tokenizer, plan.head_sources.get(job.model.arch)
    )


def predict_test(plan: Plan, folder: StudyFolder, winner: Trial, stop: threading.Event) -> np.ndarray | None:
    """Through the saved model, after every choice is made. An ablation on validation leaves the test split sealed."""
    test, ablates = plan.tokenized.corpus.test, plan.searcher.kind == "ablate"
    if test is None or (ablates and test.labels is not None and plan.job.ablation.split != "test"):
        return None
    stored = prediction_path(folder.out, winner.number, "test")
    if stored.exists() and not ablates:
        return np.load(stored)

    model = Predictor(folder.model, trust_code=True, cpu_only=plan.job.resources.gpus_per_worker == 0)
    model.after_batch = partial(_heed, stop)
    if test.labels is None:
        write_predictions(model, strings(test.texts), table := io.StringIO(), with_text=True)
        write_text(folder.out / "test_predictions.csv", table.getvalue())
        return None
    chances = model.predict_proba(strings(test.texts))
    if not ablates:  # whose verdicts rest on the workers' own predictions
        folder.save_predictions(winner.number, {"test": chances})
    return chances


def summarise(view: StudyView, test_chances: np.ndarray | None) -> dict[str, Any]:
    def unsealed(baseline: dict[str, Scores]) -> dict[str, Scores]:
        return {split: scores for split, scores in baseline.items() if split != "test" or test_chances is not None}

    states = Counter(trial.state for trial in view.trials)
    variants = judge(view) if view.kind == "ablate" else []
    summary = {
        "status": view.status,
        "command": view.kind,
        "out": str(view.out),
        "finding": finding(view, variants),
        "metric": view.job.search.metric,
        "trials": {state: states[state] for state in ("complete", "pruned", "failed")},
        "best": view.winner and _best(view, view.winner, test_chances),
        "model_trial": _saved_trial(StudyFolder(view.out)),
        "floor": unsealed(view.baseline),
        "frozen_encoder": unsealed(view.frozen),
        "data": view.data,
        "history": [_line(trial) for trial in view.trials],
    }
    return summary | ({"split": view.job.ablation.split, "variants": variants} if view.kind == "ablate" else {})


def _best(view: StudyView, winner: Trial, test_chances: np.ndarray | None) -> dict[str, Any]:
    best: dict[str, Any] = {
        "trial": winner.number,
        "params": winner.settings if view.kind == "train" else winner.params,
        "settings": winner.settings,
        "epoch": winner.best_epoch,
        "validation": winner.validation,
        "average": view.average,
        "test": None,
        "per_class": {},
    }
    if (chances := view.predictions(winner, "validation")) is not None:
        best["per_class"]["validation"] = view.task.per_class(view.rows["validation"].labels, chances)
    if test_chances is not None:
        test = view.task.evaluate(view.rows["test"].labels, test_chances, view.job.search.metric)
        best |= {"test": test["scores"], "test_interval": test["interval"]}
        best["per_class"]["test"] = test["per_class"]
    return best


def _line(trial: Trial) -> dict[str, Any]:
    fields = ("number", "state", "variant", "confirms", "seed", "params", "validation", "seconds", "error")
    return {name: getattr(trial, name) for name in fields}
