"""Small made-up data, and shorthands for writing and loading it."""

import csv
import io

from msdf.config.schema import DataConfig
from msdf.data.corpus import load_corpus
from msdf.data.rows import stream_texts
from msdf.data.table import ReadOptions

AWKWARD = ["null", "NA", "None", 'She said "fine", twice', "Two\nlines", "Crème brûlée; déjà vu", "a\\b \\, c", "007"]
ROWS = [(text, index % 2) for index, text in enumerate([*AWKWARD, *(f"The soup was number {n}" for n in range(32))])]
TEXTS = [text for text, _ in ROWS]


def numbered(count, labels=("a", "b"), stem="text number"):
    return [(f"{stem} {index}", labels[index % len(labels)]) for index in range(count)]


def as_csv(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return text.getvalue()


def load(train=None, seed=0, tables=None, **settings):
    return load_corpus(DataConfig(train=train, **settings), seed, tables or {})


def streamed(source, trained=(), **settings):
    return [text for chunk in stream_texts(source, ReadOptions(DataConfig(**settings), trained)) for text in chunk]


def pairs(corpus, *roles):
    splits = [corpus.splits[role] for role in roles or corpus.splits]
    return [
        (text, corpus.labels[label])
        for split in splits
        for text, label in zip(split.texts.to_pylist(), split.labels, strict=True)
    ]


def noted(corpus, words):
    return any(words in note for note in corpus.report.notes)
