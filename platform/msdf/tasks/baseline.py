"""A linear model on TF-IDF features: the score that any fine-tuned model has to beat."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from msdf.marks import COLUMN_MARK, PAIR_MARK
from msdf.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_matrix

    from msdf.data.corpus import Corpus

MAX_ROWS = 50_000
MAX_ROWS_TIMES_OUTPUTS = 10_000_000
MAX_WEIGHTS = 5_000_000
MAX_SPELT_CHARACTERS = 1_000_000  # of all texts: on more, parts of words cost seconds and gain little
MAX_CHARACTERS = 2_000  # of each text: about the 512 tokens that an encoder reads

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han are written without spaces, so each character is a token.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_TOKEN = rf"[^\W{_UNSPACED}]+|\S"


def baseline_rows(train_rows: int, outputs: int) -> int:
    """How many of the training rows the baseline learns from."""
    return min(train_rows, MAX_ROWS, MAX_ROWS_TIMES_OUTPUTS // max(outputs, 1))


def probe_row_limit(outputs: int) -> int:
    """The most training rows that a linear probe of the frozen encoder learns from."""
    return min(max(100 * outputs, 5_000), 20_000)


def predict_baseline(corpus: "Corpus") -> dict[str, np.ndarray]:
    """The baseline's predictions for validation, and for test if that has labels."""
    from threadpoolctl import threadpool_limits

    train, task, labels = corpus.train, corpus.task, corpus.train.labels
    assert labels is not None and corpus.validation.labels is not None

    def fit(rows: np.ndarray) -> Callable[[list[str]], np.ndarray]:
        chosen = np.random.default_rng(0).permutation(rows)[: baseline_rows(len(rows), task.outputs)]
        return _fit(task, _openings(train.texts.take(chosen)), labels[chosen], corpus.paired)

    scored = {name: split for name, split in corpus.splits.items() if split is not train and split.labels is not None}
    with threadpool_limits(1):
        predictions = {}
        if corpus.folds is not None:
            predictions["validation"] = out_of_fold(
                corpus.folds, lambda rest, held: fit(rest)(_openings(train.texts.take(held)))
            )
        if scored:
            predict = fit(np.arange(len(train)))
            predictions |= {name: predict(_openings(split.texts)) for name, split in scored.items()}
    decided = task.decided(corpus.validation.labels, predictions)
    if corpus.folds is not None and task.has_threshold:  # one for each fold, as a trial's models have
        decided["validation"] = out_of_fold(
            corpus.folds,
            lambda _, held: task.decided(labels[held], {"validation": predictions["validation"][held]})["validation"],
        )
    return decided


def out_of_fold(folds: np.ndarray, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Every row's prediction. `predict` takes the rows to learn from and the rows to predict."""
    parts = [predict(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(folds.max() + 1)]
    return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]


def _openings(texts: "pa.Array") -> list[str]:
    def opening(side: str) -> str:
        return " ".join(column[:MAX_CHARACTERS] for column in side.split(COLUMN_MARK))

    return [PAIR_MARK.join(map(opening, text.split(PAIR_MARK, 1))) for text in texts.to_pylist()]


def _fit(task: Task, texts: list[str], targets: np.ndarray, paired: bool) -> Callable[[list[str]], np.ndarray]:
    from scipy.sparse import hstack

    kinds: list[dict[str, Any]] = [{"token_pattern": _TOKEN, "ngram_range": (1, 2)}]
    if sum(map(len, texts)) <= MAX_SPELT_CHARACTERS:
        kinds.append({"analyzer": "char_wb", "ngram_range": (2, 4)})
    fitted = [_fit_features(kind, texts, MAX_WEIGHTS // task.outputs // len(kinds)) for kind in kinds]

    def transformed(texts: list[str]) -> "csr_matrix":
        return hstack([transform(texts) for _, transform in fitted], "csr")

    def compared(pairs: list[str]) -> "csr_matrix":
        """What the two texts share, what each has alone, and how alike they are."""
        first, second = (transformed([pair.partition(PAIR_MARK)[side] for pair in pairs]) for side in (0, 2))
        shared = first.minimum(second)
        return hstack([shared, first - shared, second - shared, first.multiply(second).sum(1)], "csr")

    features = compared(texts) if paired else hstack([features for features, _ in fitted], "csr")
    with warnings.catch_warnings(action="ignore"):  # about stopping early or rare classes: nothing a user can act on
        predict = task.fit_baseline(features, targets)
    return lambda unseen: predict(compared(unseen) if paired else transformed(unseen))


def _fit_features(
    kind: dict[str, Any], texts: list[str], limit: int
) -> tuple["csr_matrix", Callable[[list[str]], "csr_matrix"]]:
    """The texts' features of one kind, and the function that gives other texts'."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    # Hashing spares building and sorting a vocabulary of pairs, most of which occur once.
    hasher = HashingVectorizer(**kind, n_features=2**22, alternate_sign=False, norm=None, dtype=np.float32)
    counts = hasher.transform(texts)
    kept = commonest(np.bincount(counts.indices), len(texts), limit)
    tfidf = TfidfTransformer(sublinear_tf=True).fit(counts[:, kept]) if len(kept) else None

    def features(counts: "csr_matrix") -> "csr_matrix":
        return tfidf.transform(counts[:, kept]) if tfidf else counts[:, kept]

    return features(counts), lambda unseen: features(hasher.transform(unseen))


def commonest(rows_with_feature: np.ndarray, rows: int, limit: int) -> np.ndarray:
    """The features to keep. One that occurs once is worth its cost only when rows are few."""
    candidates = np.flatnonzero(rows_with_feature >= (2 if rows > 1000 else 1))
    return np.sort(candidates[np.argsort(-rows_with_feature[candidates], kind="stable")[:limit]])
