"""MSDF under Transformers' Trainer.hyperparameter_search on Ray: `stock` as its docs show it, or `tuned` by an expert.

python benchmarks/search/peer.py FOLDER stock|tuned search|list
"""

import json
import math
import sys
from pathlib import Path

import datasets
import optuna
import torch
import transformers
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch
from torch import nn

from msdf.cluster.session import embedded
from msdf.config.architectures import MsdfOptions
from msdf.models.heads.msdf import Vcdm
from msdf.tracking.store import import_mlflow


class PlainMsdf(nn.Module):
    """The same model in ordinary PyTorch, on padded batches."""

    def __init__(self, encoder: str, classes: int, params: dict, tuned: bool) -> None:
        super().__init__()
        self.params, self.tuned = params, tuned
        self.encoder = transformers.AutoModel.from_pretrained(encoder, add_pooling_layer=False)
        width, dropout = self.encoder.config.hidden_size, params["model.dropout"]
        self.vcdm = Vcdm(width, classes, MsdfOptions(dropout=dropout))
        self.attention = nn.MultiheadAttention(width, params["model.num_heads"], batch_first=True)
        self.narrow = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, width // 2))
        # On a CPU, two one-way GRUs over the padded batch beat one over a packed sequence.
        self.grus = nn.ModuleList(
            nn.GRU(width // 2, width // 2, batch_first=True, bidirectional=not tuned) for _ in range(1 + tuned)
        )
        self.classify = nn.Linear(width, classes)
        self.fusion_logit = nn.Parameter(torch.tensor(params["model.fusion_init"]).logit())

    def forward(self, input_ids, attention_mask, labels):
        lengths, limit = attention_mask.sum(1), self.params["train.max_length"]
        if input_ids.shape[1] > limit:
            closing = input_ids.gather(1, lengths[:, None] - 1)
            input_ids, attention_mask, lengths = (
                input_ids[:, :limit],
                attention_mask[:, :limit],
                lengths.clamp(max=limit),
            )
            input_ids = input_ids.scatter(1, lengths[:, None] - 1, closing)
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        rest, padding = hidden[:, 1:], attention_mask[:, 1:] == 0
        rest = self.narrow(self.attention(rest, rest, rest, padding, need_weights=False)[0])
        with torch.autocast("cpu", enabled=False):
            final = self.final_states(rest.float(), lengths - 1)
        weight = self.fusion_logit.sigmoid()
        logits = weight * self.vcdm(hidden[:, 0]) + (1 - weight) * self.classify(final)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}

    def final_states(self, rest, lengths):
        if not self.tuned:
            return torch.cat(list(self.grus[0](nn.utils.rnn.pack_padded_sequence(rest, lengths, True, False))[1]), 1)
        texts, mirrored = torch.arange(len(rest)), (lengths[:, None] - 1 - torch.arange(rest.shape[1])).clamp(min=0)
        sides = zip(self.grus, (rest, rest[texts[:, None], mirrored]), strict=True)
        return torch.cat([gru(side)[0][texts, lengths - 1] for gru, side in sides], 1)


class ThreeRateTrainer(transformers.Trainer):
    def create_optimizer(self, model=None):
        groups = {}
        for name, parameter in self.model.named_parameters():
            part = "lr" if name.startswith("encoder.") else "fusion_lr" if name == "fusion_logit" else "head_lr"
            decay = 0.01 * (parameter.dim() > 1 and "word_embeddings" not in name)
            groups.setdefault((self.model.params[f"train.{part}"], decay), []).append(parameter)
        settings = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
        self.optimizer = torch.optim.AdamW(settings, fused=True)  # as the Trainer's own default is
        return self.optimizer


def domain(distribution):
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return tune.choice(distribution.choices)
    return (tune.loguniform if distribution.log else tune.uniform)(distribution.low, distribution.high)


def make_trainer(folder: Path, task: dict, tuned: bool) -> transformers.Trainer:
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
        expert = {
            "save_strategy": "no",
            "train_sampling_strategy": "group_by_length",
            "per_device_eval_batch_size": 64,
            "bf16": torch.cpu._is_avx512_bf16_supported(),
            "logging_strategy": "no",
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
        }
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        **{"per_device_eval_batch_size": 32} | expert,
        per_device_train_batch_size=32,
        num_train_epochs=task["epochs"],
        warmup_steps=round(0.06 * task["epochs"] * math.ceil(len(train) / 32)),
        eval_strategy="epoch",
        use_cpu=True,
    )
    return ThreeRateTrainer(
        model_init=lambda params: PlainMsdf(task["encoder"], classes, params or task["list"][0], tuned),
        args=arguments,
        train_dataset=train,
        eval_dataset=validation,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=lambda result: {"accuracy": float((result.predictions.argmax(1) == result.label_ids).mean())},
    )


def main() -> None:
    folder, tuned, searches = Path(sys.argv[1]), sys.argv[2] == "tuned", sys.argv[3] == "search"
    task, name = json.loads((folder / "task.json").read_text()), "-".join(sys.argv[2:])
    space = {key: domain(optuna.distributions.json_to_distribution(each)) for key, each in task["space"].items()}
    goal = {"metric": "objective", "mode": "max"}
    policy = {"search_alg": BasicVariantGenerator(points_to_evaluate=task["list"])}
    if searches:
        policy = {"search_alg": OptunaSearch(**goal, seed=0), "scheduler": ASHAScheduler(**goal, max_t=task["epochs"])}
    import_mlflow()
    with embedded():
        best = make_trainer(folder, task, tuned).hyperparameter_search(
            hp_space=lambda _: space,
            compute_objective=lambda metrics: metrics["eval_accuracy"],
            n_trials=task["trials"] if searches else len(task["list"]),
            direction="maximize",
            backend="ray",
            storage_path=str(folder / name),
            callbacks=[MLflowLoggerCallback(f"sqlite:///{folder / name}.db", experiment_name=name)],
            reuse_actors=tuned,
            **policy,
        )
    trials = best.run_summary.trials
    result = {
        "best": max(trial.metric_analysis["objective"]["max"] for trial in trials),
        "epochs": sum(trial.last_result["training_iteration"] for trial in trials),
    }
    (folder / f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
