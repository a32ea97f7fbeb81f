"""What MLflow calls to load a logged model. It holds a copy of the package, and no pickle."""

from pathlib import Path
from typing import Any

import pandas as pd

from msdf.serving.files import answer_text
from msdf.serving.predictor import Predictor


class _Served:
    def __init__(self, model: Predictor) -> None:
        self.model = model

    def predict(self, table: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        if not (given := [name for name in ("text", 0) if name in table]):  # MLflow names a plain list's column 0
            raise ValueError("Give a list of strings, or a table with the column 'text'.")
        texts, task = table[given[0]].explode(), self.model.task  # MLflow makes {"text": [...]} one row of a list
        predictions = self.model.predictions(
            zip(texts, table["pair"].explode(), strict=True) if self.model.paired else texts
        )
        types = {name: answer_text if kind == "string" else float for name, kind in task.answer_types.items()}
        columns = {name: list(map(types[name], column)) for name, column in task.answers(predictions).items()}
        if (params or {}).get("probabilities"):
            columns |= {
                f"p_{label}": column for label, column in zip(task.labels, predictions.T.tolist(), strict=False)
            }
        return pd.DataFrame(columns)


def _load_pyfunc(path: str) -> _Served:
    # Whoever loads a model through MLflow runs its code already.
    return _Served(Predictor(Path(path), trust_code=True))
