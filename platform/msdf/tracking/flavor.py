"""What MLflow calls to load a logged model. It holds a copy of the package, and no pickle."""

from pathlib import Path
from typing import Any

import pandas as pd

from msdf.serving.predictor import Predictor


class _Served:
    def __init__(self, model: Predictor) -> None:
        self.model = model

    def predict(self, table: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        chances = self.model.predict_proba(table["text"].explode())  # MLflow makes {"text": [...]} one row of a list
        labels = [self.model.card.labels[index] for index in chances.argmax(1)]
        return pd.DataFrame({"label": labels, "confidence": chances.max(1).astype(float)})


def _load_pyfunc(path: str) -> _Served:
    # Whoever loads a model through MLflow runs its code already.
    return _Served(Predictor(Path(path), trust_code=True))
