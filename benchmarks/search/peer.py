"""MSDF under Transformers' Trainer.hyperparameter_search on Ray: `stock` as its docs show it, or `tuned` by an expert.

python -m benchmarks.search.peer FOLDER stock|tuned|compiled search|list|ablation
"""

import json
import math
import sys
from pathlib import Path

import datasets
import joblib
import optuna
import torch
import transformers
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch

from benchmarks.plain import PlainCls, PlainMsdf, ThreeRateTrainer, avoid_cudnn_attention
from msdf.runtime.session import connected
from msdf.tracking.store import import_mlflow

ON_GPU = torch.cuda.is_available()


def domain(distribution):
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return tune.choice(distribution.choices)
    return (tune.loguniform if distribution.log else tune.uniform)(distribution.low, distribution.high)


class KeepLeaders(transformers.TrainerCallback):
    """Saves each model that beats all before it on validation, so that it can be scored on test afterwards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_evaluate(self, args, state, control, model, metrics, **_):
        if (name := f"{metrics['eval_accuracy']:.5f}.pt") > max(
            (path.name for path in self.folder.iterdir()), default=""
        ):
            torch.save({"params": dict(model.params), "weights": model.state_dict()}, self.folder / name)


def expert_arguments() -> dict:
    return {
        "save_strategy": "no",
        "train_sampling_strategy": "group_by_length",
        "per_device_eval_batch_size": 512 if ON_GPU else 64,
        "accelerator_config": {"non_blocking": ON_GPU},
        "bf16": ON_GPU or torch.cpu._is_avx512_bf16_supported(),
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
    }


def make_trainer(folder: Path, task: dict, tuned: bool, compiled: bool, arch: str = "msdf") -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["encoder"])

    def tokenize(rows):
        ids = tokenizer(rows["text"], truncation=True, max_length=longest)["input_ids"]
        return {"input_ids": ids, "length": [len(each) for each in ids]}

    longest = max(optuna.distributions.json_to_distribution(task["space"]["train.max_length"]).choices)
    train, validation = (
        datasets.Dataset.from_csv(
            str(folder / f"{name}.csv"), cache_dir=str(folder / "cache"), keep_in_memory=True
        ).map(tokenize, batched=True)
        for name in ("train", "validation")
    )
    classes, expert = max(train["label"]) + 1, {"save_strategy": "epoch"}
    if tuned:
        # Lists are quicker to index than a Dataset, and sorted evaluation rows need next to no padding.
        train, validation = (
            rows.select_columns(["input_ids", "label"]).to_list() for rows in (train, validation.sort("length"))
        )
        expert = expert_arguments()

    def make_model(params):
        given = task["encoder"], classes, params or task["list"][0]
        model = PlainMsdf(*given, tuned) if arch == "msdf" else PlainCls(*given)
        if tuned:
            avoid_cudnn_attention()
        for layer in model.encoder.encoder.layer if compiled and params else ():
            layer.compile(dynamic=True)  # one layer's code serves all, which spares a search a minute
        return model

    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        **{"per_device_eval_batch_size": 32} | expert,
        per_device_train_batch_size=32,
        num_train_epochs=task["epochs"],
        warmup_steps=round(0.06 * task["epochs"] * math.ceil(len(train) / 32)),
        eval_strategy="epoch",
        use_cpu=not ON_GPU,
    )
    return ThreeRateTrainer(
        model_init=make_model,
        args=arguments,
        callbacks=[KeepLeaders(folder / "leaders")] if (folder / "leaders").exists() else None,
        train_dataset=train,
        eval_dataset=validation,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=lambda result: {"accuracy": float((result.predictions.argmax(1) == result.label_ids).mean())},
    )


def run_trials(trainer, folder: Path, task: dict, points: list[dict], sampled: int, tuned: bool) -> list:
    """`points` and then `sampled` more, by Optuna under ASHA. With none to sample, none is stopped."""
    space = {key: domain(optuna.distributions.json_to_distribution(each)) for key, each in task["space"].items()}
    goal, policy = (
        {"metric": "objective", "mode": "max"},
        {"search_alg": BasicVariantGenerator(points_to_evaluate=points)},
    )
    if sampled:
        policy = {
            "search_alg": OptunaSearch(**goal, seed=0, points_to_evaluate=points or None),
            "scheduler": ASHAScheduler(**goal, max_t=task["epochs"]),
        }
    if points and "seed" in points[0]:
        space["seed"] = tune.choice([point["seed"] for point in points])
    if tuned and ON_GPU:
        policy["resources_per_trial"] = {"cpu": min(joblib.cpu_count() // 4, 4), "gpu": 0.25}
    return trainer.hyperparameter_search(
        hp_space=lambda _: space,
        compute_objective=lambda metrics: metrics[f"eval_{task.get('metric', 'accuracy')}"],
        n_trials=len(points) + sampled,
        direction="maximize",
        backend="ray",
        storage_path=str(folder / "peer"),
        callbacks=[MLflowLoggerCallback(f"sqlite:///{folder}/peer.db", experiment_name="peer")],
        reuse_actors=tuned,
        **policy,
    ).run_summary.trials


def best_score(trial) -> float:
    return trial.metric_analysis["objective"]["max"]


def main() -> None:
    folder, name, work = Path(sys.argv[1]), *sys.argv[2:]
    task, tuned, trials = json.loads((folder / "task.json").read_text()), name != "stock", []
    first = task["list"][:tuned]
    import_mlflow()
    with connected("local"):
        for arch in task["variants"] if work == "ablation" else ["msdf"]:
            trainer = make_trainer(folder, task, tuned, name == "compiled", arch)
            if work == "list":
                trials = run_trials(trainer, folder, task, task["list"], 0, tuned)
                continue
            budget = task["tune" if work == "ablation" else "trials"]
            trials += (found := run_trials(trainer, folder, task, first, budget - len(first), tuned))
            if work == "ablation":
                reruns = [max(found, key=best_score).config | {"seed": seed + 1} for seed in range(task["seeds"])]
                trials += run_trials(trainer, folder, task, reruns, 0, tuned)
    epochs = sum(trial.last_result["training_iteration"] for trial in trials)
    (folder / f"{name}-{work}.json").write_text(json.dumps({"best": max(map(best_score, trials)), "epochs": epochs}))


if __name__ == "__main__":
    main()
