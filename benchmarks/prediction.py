"""A saved and an exported model beside the Transformers pipeline: same encoder, `cls` head, weights and max length.

python -m benchmarks.prediction FILE [--encoder ID] [--rows 2000] [--max-length 138] [--also FOLDER ...]

The head is random, with its bias set to divide the texts evenly, so that agreeing on labels is no easy feat.
Loading is not timed; tokenizing is. The pipeline gets the texts sorted by length, at its best batch size.
Players take turns in each round, and a figure is a player's best round.
"""

import argparse
import itertools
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
from benchmarks.figures import parse
from msdf.config.schema import DataConfig, ModelConfig
from msdf.data.rows import stream_texts
from msdf.data.table import ReadOptions
from msdf.models.pretrained import open_encoder
from msdf.models.saved import Card, save_model

LABELS = ["LABEL_0", "LABEL_1"]
BATCH_SIZES = (4, 16, 32, 64)
SORTED_RUN = 64
SINGLE_TEXTS = 60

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


def milliseconds_for_one(classify: Classify, texts: list[str]) -> float:
    """The mean, as a cascade answers some texts at once."""
    return np.mean([1000 / timed(classify, [text])[0] for text in texts[:SINGLE_TEXTS]])


def second_class(model: Any, texts: list[str]) -> np.ndarray:
    return model.predict_proba(texts)[:, 1]


def save_as_ours(model: ClsModel, name: str, max_length: int, folder: Path) -> None:
    choice = ModelConfig(arch="cls", encoder=name)
    encoder = open_encoder(choice)
    job = {"model": choice.model_dump(mode="json"), "train": {"max_length": max_length}}
    job |= {"data": {}, "search": {"metric": "accuracy"}}
    encoder_spec = encoder.spec
    card = Card(LABELS, job, 0, encoder_spec.config, encoder.revision, encoder_spec.vocabulary_size, [], "", {})
    parts = {"encoder.model.": model.model, "head.classify.1.": model.linear}
    weights = {key: value for prefix, part in parts.items() for key, value in part.state_dict(prefix=prefix).items()}
    save_model(folder, card, {key: value.cpu().numpy() for key, value in weights.items()}, encoder.tokenizer, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--encoder", default="google-bert/bert-base-chinese")
    parser.add_argument("--rows", type=int, default=2_000)
    parser.add_argument("--max-length", type=int, default=138)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--also", nargs="+", default=[], help="exported models with any head, to time as well")
    options, figures = parse(parser, "prediction")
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
        sources = {"saved": Path(scratch)}
        for name in ("onnx", "onnx int8"):
            sources[name] = Path(scratch, name)
            msdf.export(scratch, sources[name], int8="int8" in name)
        sources |= {folder: folder for folder in options.also}
        players = {name: partial(second_class, msdf.load(source)) for name, source in sources.items()}

    # Sorted, a batch holds texts of nearly one length: so does each run of this sample, one short and one long.
    order = by_length(texts, tokenizer)
    runs = [texts[index] for share in (0.25, 0.75) for index in order[int(share * len(texts)) :][:SORTED_RUN]]
    size = max(BATCH_SIZES, key=lambda size: timed(partial(run, size), runs)[0])
    alone = {"pipeline": partial(run, 1)} | players
    players = {"pipeline": partial(sorted_first, partial(run, size), tokenizer)} | players
    speeds, singles, chances = dict.fromkeys(players, 0.0), dict.fromkeys(players, np.inf), {}
    for _, name in itertools.product(range(options.rounds), players):
        singles[name] = min(singles[name], milliseconds_for_one(alone[name], texts))
        speed, chances[name] = timed(players[name], texts)
        speeds[name] = max(speeds[name], speed)
    figures.add("setup", encoder=options.encoder, rows=len(texts), pipeline_batch=size, threads=torch.get_num_threads())
    for name in players:
        gap = {} if name in options.also else {"largest_gap": float(np.abs(chances[name] - chances["pipeline"]).max())}
        ratios = {"speedup": speeds[name] / speeds["pipeline"], "share_of_time": singles[name] / singles["pipeline"]}
        figures.add(name, rows_a_second=speeds[name], ms_for_one=singles[name], **ratios, **gap)


if __name__ == "__main__":
    main()
