"""What MLflow calls to load a logged model. It holds a copy of the package, and no pickle."""

from pathlib import Path
from typing import Any

import pandas as pd

from msdf.serving.predictor import Predictor, answer_text


class _Served:
    def __init__(self, model: Predictor) -> None:
        self.model = model

    def predict(self, table: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        texts = table["text"].explode()  # MLflow makes {"text": [...]} one row of a list
        answers = self.model.answers(zip(texts, table["pair"].explode(), strict=True) if self.model.paired else texts)
        types = {
            name: answer_text if kind == "string" else float for name, kind in self.model.task.answer_types.items()
        }
        return pd.DataFrame({name: list(map(types[name], column)) for name, column in answers.items()})


def _load_pyfunc(path: str) -> _Served:
    # Whoever loads a model through MLflow runs its code already.
    return _Served(Predictor(Path(path), trust_code=True))
