"""msdf as a scikit-learn estimator."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from msdf import api
from msdf.config.schema import DEFAULT_ENCODER, flatten
from msdf.errors import UserError
from msdf.serving.model import Model


class TextClassifier(ClassifierMixin, BaseEstimator):
    """Fine-tunes an encoder on texts. A part of the rows given to `fit` is held out, to choose the epoch and calibrate.

    With one trial it trains in this process and writes nothing. With more it runs `msdf.tune`, in `out` if given.
    `settings` takes any key of a job, such as {"train.epochs": 2}.
    """

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        *,
        arch: str | None = None,
        epochs: int | None = None,
        trials: int = 1,
        settings: dict[str, Any] | None = None,
        out: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.encoder, self.arch, self.epochs, self.trials = encoder, arch, epochs, trials
        self.settings, self.out, self.random_state = settings, out, random_state

    def fit(self, X: Any, y: Any) -> "TextClassifier":
        texts, y = _texts(X), column_or_1d(y, warn=True)
        check_consistent_length(texts, y)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        seed = self.random_state
        job: dict[str, Any] = {"model.encoder": self.encoder, "model.arch": self.arch, "train.epochs": self.epochs}
        job["seed"] = seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
        job = {key: value for key, value in job.items() if value is not None} | flatten(self.settings or {})
        for key in job.keys() & {"data.positive", "train.rare_class"}:  # msdf sees each class as its place
            job[key] = str(list(map(str, classes)).index(str(job[key])))
        job |= {"data.train": pd.DataFrame({"text": texts, "label": codes}), "data.text": "text", "data.label": "label"}
        job |= {"data.task": "classification", "data.test_share": 0}
        with tempfile.TemporaryDirectory(prefix="msdf-") as scratch:
            out = Path(self.out or scratch)
            try:
                if self.trials > 1 or self.out:
                    verb = api.tune if self.trials > 1 else api.train
                    job |= {"search.trials": self.trials, "out": out}
                    out = Path(verb(None, quiet=True, **job)["out"])
                else:
                    api.train_here(out / "model", job)
            except UserError as error:
                raise ValueError(str(error)) from error  # what scikit-learn's callers expect of bad input
            self.files_ = {path.name: path.read_bytes() for path in (out / "model").iterdir() if path.is_file()}
        self.classes_ = classes
        self.__dict__.pop("_model", None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[np.array(self._model.predict(_texts(X)), np.int64)]

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        found = self._model.predict_proba(_texts(X)).astype(np.float64)
        probabilities = np.zeros((len(found), len(self.classes_)))
        probabilities[:, self._model.labels] = found / found.sum(1, keepdims=True)
        return probabilities

    def save(self, folder: str | Path) -> None:
        """As a saved model, for `msdf export`. Its labels are places in `classes_`."""
        check_is_fitted(self)
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files_.items():
            Path(folder, name).write_bytes(content)

    @cached_property
    def _model(self) -> Model:
        with tempfile.TemporaryDirectory(prefix="msdf-") as scratch:
            self.save(scratch)
            return api.load(scratch, trust_code=True)  # whoever unpickles an estimator runs its code already

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_model"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array, tags.input_tags.two_d_array = True, True, False
        return tags


def _texts(X: Any) -> list[Any]:
    if isinstance(X, str | bytes):
        raise ValueError("Give a list or a column of texts, not one string.")
    texts = column_or_1d(np.asarray(X if hasattr(X, "__len__") else list(X), object), input_name="X").tolist()
    if odd := [text for text in texts if not (isinstance(text, str) or pd.isna(text) is True)]:
        raise ValueError(f"A text must be a string, not {type(odd[0]).__name__}.")
    return texts
