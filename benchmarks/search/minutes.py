"""Draws test accuracy against minutes: msdf's default `train` and timed searches, the tuned peer, and both baselines.

    python -m benchmarks.search.minutes TRAIN VALIDATION TEST --out FOLDER [--encoder NAME] [--minutes 3 6]

The peer's time leaves out scoring on test and saving a model, which msdf's includes.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

from benchmarks.figures import Figures, parse
from benchmarks.plain import PlainMsdf
from benchmarks.search import task
from benchmarks.search.compare import timed
from benchmarks.search.small_tasks import accuracies
from msdf.data.corpus import Corpus


def score(leader: Path, encoder: str, corpus: Corpus) -> float:
    saved, tokenizer = torch.load(leader), transformers.AutoTokenizer.from_pretrained(encoder)
    model = PlainMsdf(encoder, corpus.task.outputs, saved["params"], two_grus=True).eval()
    model.load_state_dict(saved["weights"])
    texts, labels, right = corpus.test.texts.to_pylist(), torch.tensor(corpus.test.labels), 0
    for rows in np.array_split(np.argsort(list(map(len, texts))), max(len(texts) // 64, 1)):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            logits = model(batch["input_ids"], batch["attention_mask"], labels[rows])["logits"]
        right += (logits.argmax(1) == labels[rows]).sum().item()
    return right / len(texts)


def run_peer(settings: list[str], folder: Path, figures: Figures) -> None:
    """With msdf's space, and the epochs that msdf's recipe gives the paper's model."""
    plan = task.plan_search([*settings, "model.linear_probe=false"])
    corpus = plan.tokenized.corpus
    for name in ("train", "validation"):
        task.write_split(split := corpus.splits[name], np.arange(len(split)), folder / f"{name}.csv")
    task.write_task(plan, folder)
    (folder / "leaders").mkdir()
    started, seconds = time.time(), timed(["-m", "benchmarks.search.peer", str(folder), "tuned", "search"], folder)
    for leader in sorted((folder / "leaders").iterdir()):
        test = score(leader, plan.job.model.encoder, corpus)
        figures.add("peer", minutes=(leader.stat().st_mtime - started) / 60, test=test)
    figures.add("peer", minutes=seconds / 60, test=test)


def draw(file: Path) -> None:
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    ours, peers = ([line for line in lines if line["what"] == what] for what in ("msdf", "peer"))
    axes = (figure := Figure((7, 3.6), layout="constrained")).subplots()
    for points, key, style in (
        (ours, "msdf", {"label": "msdf", "marker": "o", "color": "#d55e00"}),
        (peers, "test", {"label": "Transformers on Ray Tune, tuned", "drawstyle": "steps-post", "color": "#0072b2"}),
    ):
        axes.plot([line["minutes"] for line in points], [100 * line[key] for line in points], lw=2, **style)
    for key, label, dashes in (("frozen", "The frozen encoder", "--"), ("tf_idf", "TF-IDF", ":")):
        axes.axhline(100 * ours[0][key], color="0.4", ls=dashes, label=label)
    axes.set(
        xlabel="Minutes", ylabel="Test accuracy, %", xlim=0, ylim=100 * min(ours[0]["tf_idf"], ours[0]["frozen"]) - 6
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in (splits := ("train", "validation", "test")):
        parser.add_argument(split, type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--minutes", nargs="*", type=float, default=[3, 6])
    arguments, figures = parse(parser, "minutes")
    if not figures.file or figures.file.exists():
        parser.error("give a new folder as --out")
    settings = [f"data.{split}={getattr(arguments, split).absolute()}" for split in splits]
    settings.append(f"model.encoder={arguments.encoder}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for number, command in enumerate([["train"], *(["tune", f"search.minutes={m}"] for m in arguments.minutes)]):
            seconds = timed(["-m", "msdf", *command, *settings, f"out={number}"], scratch)
            figures.add("msdf", command=" ".join(command), minutes=seconds / 60, **accuracies(scratch / str(number)))
        run_peer(settings, scratch, figures)
    draw(figures.file)


if __name__ == "__main__":
    main()
