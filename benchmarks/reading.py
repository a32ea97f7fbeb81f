"""Time and peak memory of reading and tokenizing a generated CSV, at several sizes.

python benchmarks/reading.py [--rows 200000 2000000] [--encoder ID] [--max-length 128]
"""

import argparse
import csv
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from msdf.config.schema import DataConfig
from msdf.data.corpus import load_corpus
from msdf.models.token_arrays import tokenize

CLASSES = 20
ROWS_AT_ONCE = 10_000


def write_csv(path: Path, rows: int, tokenizer_file: str) -> None:
    """Texts of 10 to 50 words, the length of a news summary. Half hold a comma, and so are quoted."""
    vocabulary = Tokenizer.from_file(tokenizer_file).get_vocab()
    words = np.array(sorted(word for word in vocabulary if word.isascii() and word.isalpha()), dtype=object)
    random = np.random.default_rng(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for start in range(0, rows, ROWS_AT_ONCE):
            size = min(ROWS_AT_ONCE, rows - start)
            drawn = random.choice(words, (size, 50))
            drawn[::2, 4] += ","
            texts = (" ".join(row[:length]) for row, length in zip(drawn, random.integers(10, 51, size), strict=True))
            writer.writerows(zip(texts, random.integers(CLASSES, size=size).tolist(), strict=True))


def measure(path: Path, tokenizer_file: str, max_length: int) -> tuple[float, float, int, float]:
    """Seconds to read, seconds to tokenize, tokens, and the process's peak memory in MB."""
    tokenizer = Tokenizer.from_file(tokenizer_file)
    start = time.perf_counter()
    corpus = load_corpus(DataConfig(train=str(path)), seed=0)
    read = time.perf_counter()
    arrays = [tokenize(tokenizer, split.texts, max_length) for split in corpus.splits.values()]
    end = time.perf_counter()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return read - start, end - read, sum(len(tokens.ids) for tokens in arrays), peak_bytes / 1e6


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time and peak memory of reading and tokenizing a generated CSV.")
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-length", type=int, default=128)
    options = parser.parse_args()
    tokenizer_file = hf_hub_download(options.encoder, "tokenizer.json")
    print("| rows | file, MB | tokens | read and split, s | tokenize, s | rows a second | peak memory, MB |")
    print("|---:|---:|---:|---:|---:|---:|---:|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.csv"
            in_new_process(write_csv, path, rows, tokenizer_file)
            reading, tokenizing, tokens, peak = in_new_process(measure, path, tokenizer_file, options.max_length)
            print(
                f"| {rows:,} | {path.stat().st_size / 1e6:,.0f} | {tokens:,} | {reading:.1f} | {tokenizing:.1f} "
                f"| {rows / (reading + tokenizing):,.0f} | {peak:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
