"""What every player trains on: random weights, and random texts with the lengths of the papers' data sets."""

import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers

from msdf.training.distributed import best_device

BATCH = 64
DEVICE = best_device()
SIZES = {
    "base": {},
    "mini": {"hidden_size": 384, "intermediate_size": 1536},
    "tiny": {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512},
}
_PERCENTS = (0, 1, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 99.5, 100)


@dataclass(frozen=True)
class Shape:
    max_length: int
    classes: int
    vocabulary: int
    tokens_in_use: int
    percentiles: tuple[int, ...]  # of the texts' lengths in tokens, once cut to max_length

    def rows(self, count: int, seed: int) -> list[dict]:
        random = np.random.default_rng(seed)
        lengths = np.interp(100 * random.random(count), _PERCENTS, self.percentiles).round().astype(int)
        ids = (self.tokens_in_use ** random.random(lengths.sum())).astype(int)  # Zipf's law; 0 is for padding
        texts, labels = np.split(ids, np.cumsum(lengths)[:-1]), random.integers(self.classes, size=count)
        return [{"input_ids": text.tolist(), "label": int(label)} for text, label in zip(texts, labels, strict=True)]

    def save_encoder(self, scratch: Path, size: str) -> str:
        if not (folder := scratch / f"{size}-{self.vocabulary}").exists():
            config = transformers.BertConfig(vocab_size=self.vocabulary, **SIZES[size])
            torch.manual_seed(0)
            transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
        return str(folder)


SHAPES = {
    "thucnews": Shape(38, 10, 21128, 4831, (6, 11, 14, 15, 17, 18, 19, 20, 21, 22, 23, 24, 24, 26, 26, 26, 32)),
    "waimai": Shape(138, 2, 21128, 2703, (6, 7, 8, 10, 12, 14, 16, 19, 23, 28, 37, 52, 70, 100, 128, 138, 138)),
    "ag_news": Shape(128, 4, 30522, 20512, (19, 26, 32, 36, 41, 45, 48, 51, 54, 57, 62, 70, 82, 111, 123, 128, 128)),
}


def params_of(trial: int, shape: Shape) -> dict:
    """Settings that change from trial to trial, as they do in a search."""
    random = np.random.default_rng(trial)
    return {
        "train.lr": random.uniform(1e-5, 1e-4),
        "train.head_lr": random.uniform(1e-4, 1e-3),
        "train.fusion_lr": random.uniform(1e-3, 1e-2),
        "train.max_length": shape.max_length,
        "model.dropout": random.uniform(0.1, 0.5),
        "model.num_heads": (8, 4, 16, 2)[trial % 4],
        "model.fusion_init": random.uniform(0.1, 0.9),
    }


def card() -> dict[str, str]:
    return {"name": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", "torch": torch.__version__}


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """One trial's figures. Training counts the quicker of its last two quarters, and evaluation a second pass."""

    def __init__(self, steps: int) -> None:
        self.marks, self.times = (steps // 2, steps * 3 // 4, steps), {0: clock()}
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def after_step(self, done: int) -> None:
        if done in (1, *self.marks):
            self.times[done] = clock()

    def finish(self, evaluate, rows: int) -> dict[str, float]:
        evaluate()
        ended = clock()
        evaluate()
        return {
            "train": max(BATCH * (b - a) / (self.times[b] - self.times[a]) for a, b in pairwise(self.marks)),
            "evaluate": rows / (clock() - ended),
            "switch": self.times[1] - self.times[0],
            "seconds": ended - self.times[0],
            "memory": torch.cuda.max_memory_reserved() / 1e9 if DEVICE.type == "cuda" else 0,
        }
