"""Rows a second of a saved model beside the Transformers pipeline: same encoder, `cls` head, weights and max length.

python benchmarks/prediction.py FILE [--encoder ID] [--rows 10000] [--max-length 138] [--unsorted-rows 2000]

The head is random, with its bias set to divide the texts evenly, so that agreeing on labels is no easy feat.
Loading is not timed; tokenizing is. The unsorted pipeline is by far the slowest, and its rate does not depend on the
number of rows, so it runs on a random part of them.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import SequenceClassifierOutput

import msdf
from msdf.config.schema import DataConfig, ModelConfig
from msdf.data.rows import stream_texts
from msdf.data.table import ReadOptions
from msdf.models.pretrained import open_encoder
from msdf.serving.saved import Card, save_model

LABELS = ["LABEL_0", "LABEL_1"]
BATCH_SIZES = (1, 4, 16, 64)
SAMPLE_ROWS, SORTED_RUN = 128, 64
TIE = 1e-4  # a probability this close to a half may fall either way

Classify = Callable[[list[str]], np.ndarray]  # texts to the second class's probabilities


class ClsModel(transformers.PreTrainedModel):
    """The library's encoder under our `cls` head. Its own classifiers add a dense layer, and so do more work."""

    _supports_sdpa = True

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder.config)
        encoder.pooler = None
        self.model, self.linear = encoder, torch.nn.Linear(encoder.config.hidden_size, len(LABELS))
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        pass

    def forward(self, **inputs: torch.Tensor) -> SequenceClassifierOutput:
        return SequenceClassifierOutput(logits=self.linear(self.model(**inputs).last_hidden_state[:, 0]))


def through_pipeline(pipeline: Any, max_length: int, batch_size: int, texts: list[str]) -> np.ndarray:
    answers = pipeline(texts, batch_size=batch_size, truncation=True, max_length=max_length)
    return np.array([each["score"] if each["label"] == LABELS[1] else 1 - each["score"] for each in answers])


def by_length(texts: Sequence[str], tokenizer: Any) -> np.ndarray:
    return np.argsort([len(ids) for ids in tokenizer(list(texts))["input_ids"]], kind="stable")


def sorted_first(classify: Classify, tokenizer: Any, texts: list[str]) -> np.ndarray:
    order = by_length(texts, tokenizer)
    return classify([texts[index] for index in order])[np.argsort(order)]


def timed(classify: Classify, texts: list[str]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    chances = classify(texts)
    return len(texts) / (time.perf_counter() - start), chances


def best_batch_size(run: Callable[[int, list[str]], np.ndarray], sample: list[str], name: str) -> int:
    speeds = {size: timed(partial(run, size), sample)[0] for size in BATCH_SIZES}
    print(f"{name}, rows a second by batch size:", ", ".join(f"{size}: {speed:.1f}" for size, speed in speeds.items()))
    return max(speeds, key=speeds.__getitem__)


def save_as_ours(model: ClsModel, name: str, max_length: int, folder: Path) -> None:
    choice = ModelConfig(arch="cls", encoder=name)
    encoder = open_encoder(choice)
    job = {"model": choice.model_dump(mode="json"), "train": {"max_length": max_length}}
    encoder_spec = encoder.spec
    card = Card(LABELS, job, 0, encoder_spec.config, encoder.revision, encoder_spec.vocabulary_size, [], "", {})
    parts = {"encoder.model.": model.model, "head.classify.1.": model.linear}
    weights = {key: value for prefix, part in parts.items() for key, value in part.state_dict(prefix=prefix).items()}
    save_model(folder, card, {key: value.cpu().numpy() for key, value in weights.items()}, encoder.tokenizer, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--encoder", default="google-bert/bert-base-chinese")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--max-length", type=int, default=138)
    parser.add_argument("--unsorted-rows", type=int, default=2_000)
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # it warns of a model class that it does not know
    transformers.logging.disable_progress_bar()
    every = [text for chunk in stream_texts(options.file, ReadOptions(DataConfig())) for text in chunk]
    texts = [every[index] for index in np.random.default_rng(0).permutation(len(every))[: options.rows]]

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.encoder)
    model = ClsModel(transformers.AutoModel.from_pretrained(options.encoder, dtype=torch.float32)).eval()
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    run = partial(through_pipeline, pipeline, options.max_length)
    model.linear.bias.data[1] -= torch.tensor(np.median(run(4, texts[:32]))).logit().item()  # also the warm-up
    with tempfile.TemporaryDirectory() as scratch:
        save_as_ours(model, options.encoder, options.max_length, Path(scratch, "model"))
        ours = msdf.load(scratch)
    ours.predict(texts[:32])

    # Sorted, a batch holds texts of nearly one length: so does each run of this sample, one short and one long.
    order = by_length(texts, tokenizer)
    runs = [texts[index] for share in (0.25, 0.75) for index in order[int(share * len(texts)) :][:SORTED_RUN]]
    plain_size = best_batch_size(run, texts[:SAMPLE_ROWS], "Pipeline")
    sorted_size = best_batch_size(run, runs, "Pipeline, sorted")
    rivals = {
        f"pipeline, batches of {plain_size}": (partial(run, plain_size), texts[: options.unsorted_rows]),
        f"pipeline, sorted by length, batches of {sorted_size}": (
            partial(sorted_first, partial(run, sorted_size), tokenizer),
            texts,
        ),
    }

    speed, chances = timed(lambda rows: ours.predict_proba(rows)[:, 1], texts)
    print(f"\n{options.encoder} on {ours.model.device}, {torch.get_num_threads()} threads.", end=" ")
    print(f"{(chances > 0.5).mean():.0%} of the texts get the second label.\n")
    print("| | rows | rows a second | msdf's speed-up | same labels | largest gap in probability |")
    print("|---|---:|---:|---:|---:|---:|")
    print(f"| msdf | {len(texts):,} | {speed:,.1f} | | | |", flush=True)
    for name, (classify, rows) in rivals.items():
        their_speed, theirs = timed(classify, rows)
        mine = chances[: len(rows)]
        same = (mine > 0.5) == (theirs > 0.5)
        print(
            f"| {name} | {len(rows):,} | {their_speed:,.1f} | {speed / their_speed:.2f} | {same.sum():,} "
            f"| {np.abs(mine - theirs).max():.1e} |",
            flush=True,
        )
        if (~same & (np.abs(mine - 0.5) > TIE)).any():
            raise SystemExit("The labels differ by more than rounding explains, so the speeds cannot be compared.")


if __name__ == "__main__":
    main()
