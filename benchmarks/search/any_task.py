"""A search on any task, beside the tuned peer with Transformers' own model for it, on the same splits.

python -m benchmarks.search.any_task data.train=FILE [KEY=VALUE ...] [--minutes 8 | --share 0.5]

The peer has msdf's rates and ranges, and the epochs that msdf gives a plain head. Its time leaves out scoring test.
"""

import argparse
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import optuna
import torch
import transformers

import msdf
from benchmarks.figures import parse
from benchmarks.search.compare import timed
from benchmarks.search.peer import ON_GPU, expert_arguments, run_trials
from msdf.analysis.verdicts import compare_models
from msdf.config.request import make_request, parse_overrides
from msdf.config.schema import USUAL_TRIALS
from msdf.data.corpus import load_corpus
from msdf.marks import PAIR_MARK
from msdf.runtime.session import connected
from msdf.tracking.store import import_mlflow

RATES = ("train.lr", "train.head_lr")


class TwoRateTrainer(transformers.Trainer):
    def create_optimizer(self, model=None):
        named, rates = list(self.model.named_parameters()), self.model.rates
        groups = [
            {"params": [weight for name, weight in named if ("classifier" in name) == in_head], "lr": rates[key]}
            for in_head, key in enumerate(RATES)
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        return self.optimizer


class KeepLeader(transformers.TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_evaluate(self, args, state, control, model, metrics, **_):
        if metrics["eval_merit"] > max((float(path.stem) for path in self.folder.glob("*.pt")), default=-1e9):
            torch.save(model.state_dict(), self.folder / f"{metrics['eval_merit']!r}.pt")


def make_trainer(folder: Path) -> tuple[TwoRateTrainer, dict, dict]:
    setup = pickle.loads((folder / "setup.pickle").read_bytes())
    task, metric, tokenizer = setup["task"], setup["name"], transformers.AutoTokenizer.from_pretrained(setup["encoder"])

    def rows(texts, labels):
        sides = map(list, zip(*(text.split(PAIR_MARK) for text in texts), strict=True))
        encoded = tokenizer(*sides, truncation=True, max_length=setup["max_length"])
        if task.problem_type != "single_label_classification":
            labels = (labels - task.mean) / task.spread if task.problem_type == "regression" else labels.astype(float)
        return [
            {key: each[row] for key, each in encoded.items()} | {"labels": y} for row, y in enumerate(labels.tolist())
        ]

    def make_model(params):
        kind = {"num_labels": task.outputs, "problem_type": task.problem_type}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(setup["encoder"], **kind)
        model.rates = params or setup["first"]
        return model

    def merit(result):
        labels, predicted = setup["splits"]["validation"][1], task.predictions(torch.tensor(result.predictions)).numpy()
        scores = task.score(labels, task.decided(labels, {"validation": predicted})["validation"])
        return {"merit": task.merit(metric, scores[metric])}

    data = {split: rows(*each) for split, each in setup["splits"].items()}
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        **expert_arguments(),
        per_device_train_batch_size=32,
        num_train_epochs=setup["epochs"],
        warmup_steps=0.06,
        eval_strategy="epoch",
        use_cpu=not ON_GPU,
    )
    parts = {"train_dataset": data["train"], "eval_dataset": data["validation"], "callbacks": [KeepLeader(folder)]}
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = TwoRateTrainer(
        model_init=make_model, args=arguments, data_collator=collator, compute_metrics=merit, **parts
    )
    # The Trainer would group validation rows by length too, and give their predictions in that order.
    trainer._get_eval_sampler = torch.utils.data.SequentialSampler
    return trainer, setup, data


def search_as_peer(folder: Path) -> None:
    trainer, setup, _ = make_trainer(folder)
    import_mlflow()
    with connected("local"):
        run_trials(trainer, folder, setup, [setup["first"]], setup["trials"] - 1, tuned=True)


def peers_predictions(folder: Path) -> dict[str, np.ndarray]:
    trainer, setup, data = make_trainer(folder)
    trainer.model.load_state_dict(torch.load(max(folder.glob("*.pt"), key=lambda path: float(path.stem))))
    trainer.compute_metrics, task, splits = None, setup["task"], setup["splits"]
    logits = {split: torch.tensor(trainer.predict(data[split]).predictions) for split in ("validation", "test")}
    return task.decided(
        splits["validation"][1], {split: task.predictions(each).numpy() for split, each in logits.items()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--minutes", type=float, help="msdf's budget, in place of its default number of trials")
    parser.add_argument("--share", type=float, help="or that budget as a share of the time that the peer takes")
    parser.add_argument("--peer-trials", type=int, default=USUAL_TRIALS)
    parser.add_argument("--players", nargs="+", choices=("msdf", "peer"), default=["msdf", "peer"])
    arguments, figures = parse(parser, "any_task")
    settings = ["model.encoder=sentence-transformers/all-MiniLM-L6-v2", *arguments.settings]
    plain = msdf.check(*settings, "model.arch=cls", command="train")
    first, job = plain["first_trial"], make_request(None, parse_overrides(settings)).job
    corpus, metric = load_corpus(job.data, job.seed), plain["metric"]
    ranges = {key: optuna.distributions.FloatDistribution(0.4 * first[key], 5 * first[key], log=True) for key in RATES}
    setup = {
        "task": corpus.task,
        "splits": {name: (split.texts.to_pylist(), split.labels) for name, split in corpus.splits.items()},
        "space": {key: optuna.distributions.distribution_to_json(each) for key, each in ranges.items()},
        "first": {key: first[key] for key in RATES},
        **{
            name: first[f"{section}.{name}"]
            for section, name in [("model", "encoder"), ("train", "epochs"), ("train", "max_length")]
        },
        "metric": "merit",
        "name": metric,
        "trials": arguments.peer_trials,
    }
    with tempfile.TemporaryDirectory() as name:
        folder, minutes, peer = Path(name), arguments.minutes, None
        task, (texts, labels) = corpus.task, setup["splits"]["test"]
        if "peer" in arguments.players:
            (folder / "setup.pickle").write_bytes(pickle.dumps(setup))
            program = "from benchmarks.search.any_task import *; search_as_peer(Path.cwd())"
            theirs, predictions = timed(["-c", program], folder), peers_predictions(folder)
            peer = task.measure(labels, predictions["test"], metric)
            validation = task.score(corpus.validation.labels, predictions["validation"])[metric]
            found = {"best": peer.value, "validation": validation, "trials": setup["trials"], "epochs": setup["epochs"]}
            figures.add(job.data.train, player="peer", metric=metric, seconds=theirs, **found)
            minutes = arguments.share * theirs / 60 if arguments.share else minutes
        if "msdf" in arguments.players:
            budget = [f"search.minutes={minutes:.1f}"] if minutes else []
            ours = timed(["-m", "msdf", "tune", *settings, *budget, "out=out"], folder)
            summary = json.loads((folder / "out/summary.json").read_text())
            found = {name: summary[name]["test"][metric] for name in ("best", "floor", "frozen_encoder")}
            found["validation"] = (summary["best"].get("average") or summary["best"])["validation"][metric]
            if peer:
                model = msdf.load(folder / "out")
                predicted = model.predictions([text.split(PAIR_MARK) if model.paired else text for text in texts])
                lead = compare_models(peer, task.measure(labels, predicted, metric), metric, 1)
                found |= {"times_as_fast": theirs / ours, "lead": lead.delta, "interval": lead.interval}
            figures.add(job.data.train, player="msdf", metric=metric, seconds=ours, **found, **summary["trials"])


if __name__ == "__main__":
    main()
