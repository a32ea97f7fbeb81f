"""Hyperparameter search and ablation for fine-tuning text classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msdf.api import ablate, audit, check, compare, evaluate, export, load, predict, report, train, trials, tune, ui
    from msdf.errors import StudyFailed, UserError
    from msdf.estimator import TextClassifier
    from msdf.models.heads.base import Head
    from msdf.models.heads.options import HeadOptions
    from msdf.models.packing import Tokens

__version__ = "0.1.0"
__all__ = [
    "Head",
    "HeadOptions",
    "StudyFailed",
    "TextClassifier",
    "Tokens",
    "UserError",
    "ablate",
    "audit",
    "check",
    "compare",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "train",
    "trials",
    "tune",
    "ui",
]
_HOMES = {
    "Head": "models.heads.base",
    "HeadOptions": "models.heads.options",
    "StudyFailed": "errors",
    "TextClassifier": "estimator",
    "Tokens": "models.packing",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that no process imports more than its own part."""
    if name == "testing":
        return importlib.import_module("msdf.testing")
    if name not in __all__:
        raise AttributeError(f"module 'msdf' has no attribute '{name}'")
    return getattr(importlib.import_module(f"msdf.{_HOMES.get(name, 'api')}"), name)
