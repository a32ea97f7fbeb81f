"""Synthetic studies, with predictions on disk, as the report's readers get them."""

from pathlib import Path

import numpy as np

from msdf.config.schema import Job
from msdf.search.folder import StudyFolder
from msdf.search.view import Rows, StudyView, Trial, Variant, prediction_path
from msdf.tasks.classification import Classification
from msdf.tasks.metrics import score

LABELS = ["world", "sports", "business", "科技"]


def predictions(labels, classes, skill, seed):
    """Probabilities from a model whose errors come mostly from the rows and partly from its seed."""
    shape = (len(labels), classes)
    logits = np.random.default_rng(99).normal(size=shape) + 0.3 * np.random.default_rng(seed).normal(size=shape)
    logits[np.arange(len(labels)), labels] += skill
    odds = np.exp(2 * (logits - logits.max(1, keepdims=True)))
    return (odds / odds.sum(1, keepdims=True)).astype(np.float32)


def store(out, number, split, probabilities):
    path = prediction_path(out, number, split)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, probabilities)


def curve(scores, epochs=3):
    return [
        {
            "step": 10 * epoch,
            "epoch": float(epoch),
            "time": 0.0,
            "train_loss": scores["loss"] + 1 / epoch**2,
            "probe": scores["macro_f1"] - 0.03 / epoch,
            "validation": {name: value - 0.01 * (3 - epoch) ** 2 for name, value in scores.items()},
            "signals": {"fusion_weight": 0.6 - 0.1 * scores["loss"] * epoch**0.5, "gate_shift": 0.002 * epoch},
        }
        for epoch in range(1, epochs + 1)
    ]


def empty_view(out, kind, names=LABELS, rows=600, text="row", job=None, **fields):
    labels = np.arange(rows) % len(names)
    splits = {split: Rows([f"{text} {split} {row}" for row in range(rows)], labels) for split in ("validation", "test")}
    baseline = {split: score(labels, predictions(labels, len(names), 2, len(split))) for split in splits}
    data = {"splits": {"train": 4000, "validation": rows, "test": rows}, "dropped": {"empty text": 2}, "notes": [text]}
    defaults = {"status": "finished", "trials": [], "winner": None, "rows": splits, "baseline": baseline, "data": data}
    return StudyView(
        out=Path(out), kind=kind, job=Job.model_validate(job or {}), task=Classification(names), **defaults | fields
    )


def run(view, number, skill, seed=0, splits=("validation", "test"), params=None, **fields):
    """Add a complete trial to the view."""
    labels, params = view.rows["validation"].labels, params or {}
    predicted = {split: predictions(labels, len(view.task.labels), skill, [number, len(split)]) for split in view.rows}
    for split in splits:
        store(view.out, number, split, predicted[split])
    scores = score(labels, predicted["validation"])
    settings = {"model.arch": "msdf", "model.fusion_init": 0.6, "train.seed": seed} | params
    facts = {"best_epoch": 3.0, "inference_ms": 0.5, "parameters": 500_000, "started": 1e9 + 40 * number, "seconds": 35}
    trial = Trial(number, "complete", params, settings, curve=curve(scores), validation=scores, **facts | fields)
    view.trials.append(trial)
    return trial


def ablation(out, skills, seeds=3, changes=None, settings=None, **options):
    """An ablation with a variant of each skill. `settings` are the job's `ablation` keys."""
    variants = [Variant(name, (changes or {}).get(name, {}), "the job's settings") for name in skills]
    job = {"ablation": {"seeds": seeds} | (settings or {})}
    view = empty_view(out, "ablate", job=job, variants=variants, **options)
    for seed in range(seeds):
        for variant in variants:
            run(view, len(view.trials), skills[variant.name], seed, params=variant.changes, variant=variant.name)
    return view


def search(out, trials=24, **options):
    """A search in which the learning rate matters, with conditional, null and pruned cases. It names no winner."""
    view, random = empty_view(out, "tune", **options), np.random.default_rng(0)
    for number in range(trials):
        params = {
            "train.lr": float(10 ** random.uniform(-5.5, -3)),
            "model.dropout": float(random.uniform(0.1, 0.5)) if number else None,
            "model.arch": str(random.choice(["msdf", "attention_pool", "cls", "bigru_cnn"])),
        }
        if params["model.arch"] == "msdf":
            params["model.kept_features"] = [None, 33, 128][number % 3]
        skill = 2.6 - 0.5 * (np.log10(params["train.lr"]) + 4) ** 2
        trial = run(view, number, skill, splits=(), params=params, inference_ms=float(random.uniform(0.3, 2)))
        if skill < 2 and number > 3:
            view.trials[-1] = Trial(
                number, "pruned", params, trial.settings, curve=trial.curve[:1], started=trial.started
            )
    return view


def with_winner(view, splits=("validation", "test")):
    winner = max((trial for trial in view.trials if trial.validation), key=lambda trial: trial.merit("macro_f1"))
    for split in splits:
        store(view.out, winner.number, split, predictions(view.rows[split].labels, len(view.task.labels), 2.6, 1))
    return StudyView(**vars(view) | {"winner": winner})


def with_rivals(view, first=2.0, floor=2.0):
    """With the predictions of the first trial and of TF-IDF, at those skills."""
    for seed, (rival, skill) in enumerate({"first": first, "floor": floor}.items(), 50):
        predicted = {
            split: predictions(rows.labels, len(view.task.labels), skill, seed) for split, rows in view.rows.items()
        }
        StudyFolder(view.out).save_predictions(rival, predicted)
    view.baseline.update({split: score(view.rows[split].labels, each) for split, each in predicted.items()})
    return view
