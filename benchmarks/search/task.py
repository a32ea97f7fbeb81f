"""The one task that msdf and its peers all get: the same rows, encoder, space and fixed list."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from msdf.config.request import make_request, parse_overrides
from msdf.data.corpus import Split, load_corpus
from msdf.search.dimensions import read_space
from msdf.search.plan import Plan, make_plan
from msdf.search.search import Search
from msdf.search.space import suggest

EPOCHS, TRIALS, LISTED = 3, 24, 16
ABLATION = {"variants": ["msdf", "cls"], "tune": 8, "seeds": 3}
TINY = "google/bert_uncased_L-2_H-128_A-2"
optuna.logging.set_verbosity(optuna.logging.ERROR)


def write_split(split: Split, rows: np.ndarray, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        texts = split.texts.take(rows).to_pylist()
        csv.writer(file).writerows([("text", "label"), *zip(texts, split.labels[rows], strict=True)])


def write_rows(
    source: str, folder: Path, encoder: str, train_rows: int = 2000, validation_rows: int = 1000
) -> list[str]:
    """Returns msdf's settings for those rows."""
    corpus = load_corpus(make_request(None, {"data.train": source, "data.validation_share": 0.3}).job.data, 0)
    for name, count in (("train", train_rows), ("validation", validation_rows)):
        split = corpus.splits[name]
        write_split(split, np.random.default_rng(0).permutation(len(split))[:count], folder / f"{name}.csv")
    files = [f"data.{name}={folder / name}.csv" for name in ("train", "validation")]
    files += ["model.linear_probe=false", "train.token_dropout=0"]  # the peers train the paper's model, on whole texts
    return [*files, "data.test_share=0", f"model.encoder={encoder}", f"train.epochs={EPOCHS}", "search.metric=accuracy"]


def plan_search(settings: list[str]) -> Plan:
    request = make_request(None, parse_overrides(settings))
    return make_plan(request, lambda request, tokenized: Search(request, tokenized, read_space(request)))


def distributions(plan: Plan) -> dict[str, Any]:
    """The shipped space, as msdf fits it to this task."""
    found: dict[str, Any] = {}
    handle = optuna.create_study().ask()
    plan.searcher.space.draw(lambda key, within: suggest(handle, key, found.setdefault(key, within)))
    return found


def configurations(plan: Plan, count: int) -> list[dict[str, Any]]:
    """The recipe, then points drawn at random from the space."""
    study, space = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), distributions(plan)
    return [plan.searcher.space.priors[0], *(study.ask(space).params for _ in range(count - 1))]


def write_task(plan: Plan, folder: Path, **changes: Any) -> None:
    task = {
        "encoder": plan.job.model.encoder,
        "epochs": plan.searcher.first.train.epochs,
        "trials": TRIALS,
        "space": {key: optuna.distributions.distribution_to_json(each) for key, each in distributions(plan).items()},
        "list": configurations(plan, LISTED),
    }
    (folder / "task.json").write_text(json.dumps(task | ABLATION | changes))
