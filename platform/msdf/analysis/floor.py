"""TF-IDF with logistic regression: the score that any fine-tuned model has to beat."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from msdf.tasks.metrics import score
from msdf.tasks.task import Scores

if TYPE_CHECKING:  # the report reads this module's limits, and should not pay for Arrow or scikit-learn
    import pyarrow as pa

    from msdf.data.corpus import Corpus

FLOOR_NAME, FLOOR_SHORT_NAME = "TF-IDF with logistic regression", "TF-IDF floor"
MAX_ROWS = 50_000
MAX_ROWS_TIMES_CLASSES = 10_000_000
MAX_WEIGHTS = 5_000_000
MAX_CHARACTERS = 2_000  # of each text: about the 512 tokens that an encoder reads

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han are written without spaces, so each character is a token.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_TOKEN = rf"[^\W{_UNSPACED}]+|\S"


def floor_rows(train_rows: int, classes: int) -> int:
    """How many of the training rows the floor learns from."""
    return min(train_rows, MAX_ROWS, MAX_ROWS_TIMES_CLASSES // max(classes, 1))


def score_baseline(corpus: "Corpus") -> dict[str, Scores]:
    """The floor's scores on validation, and on test if that has labels."""
    from threadpoolctl import threadpool_limits

    train, classes = corpus.train, len(corpus.labels)
    assert train.labels is not None
    chosen = np.random.default_rng(0).permutation(len(train))[: floor_rows(len(train), classes)]
    with threadpool_limits(1):
        predict = _fit(_openings(train.texts.take(chosen)), train.labels[chosen], classes)
        return {
            name: score(split.labels, predict(_openings(split.texts)))
            for name, split in corpus.splits.items()
            if name != "train" and split.labels is not None and len(split)
        }


def _openings(texts: "pa.Array") -> list[str]:
    return [text[:MAX_CHARACTERS] for text in texts.to_pylist()]


def _fit(texts: list[str], labels: np.ndarray, classes: int) -> Callable[[list[str]], np.ndarray]:
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression

    # Hashing spares building and sorting a vocabulary of pairs, most of which occur once.
    hasher = HashingVectorizer(
        token_pattern=_TOKEN, ngram_range=(1, 2), n_features=2**22, alternate_sign=False, norm=None, dtype=np.float32
    )
    counts = hasher.transform(texts)
    kept = _commonest(np.bincount(counts.indices), len(texts), MAX_WEIGHTS // classes)
    prior = (np.bincount(labels, minlength=classes) + 1) / (len(labels) + classes)
    if not len(kept) or len(np.unique(labels)) < 2:
        return lambda unseen: np.tile(prior, (len(unseen), 1))

    tfidf = TfidfTransformer(sublinear_tf=True)
    model = LogisticRegression(C=20, solver="newton-cg", tol=1e-4, max_iter=15)
    with warnings.catch_warnings(action="ignore"):  # about stopping early or rare classes: nothing a user can act on
        model.fit(tfidf.fit_transform(counts[:, kept]), labels)

    def predict(unseen: list[str]) -> np.ndarray:
        probabilities = np.tile(prior, (len(unseen), 1))  # a class that train lacks keeps its small prior
        features = tfidf.transform(hasher.transform(unseen)[:, kept])
        probabilities[:, model.classes_] = model.predict_proba(features) * prior[model.classes_].sum()
        return probabilities

    return predict


def _commonest(rows_with_feature: np.ndarray, rows: int, limit: int) -> np.ndarray:
    """The features to keep. One that occurs once is worth its cost only when rows are few."""
    candidates = np.flatnonzero(rows_with_feature >= (2 if rows > 1000 else 1))
    return np.sort(candidates[np.argsort(-rows_with_feature[candidates], kind="stable")[:limit]])
