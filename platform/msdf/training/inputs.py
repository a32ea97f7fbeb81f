"""What a trial trains on."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from msdf.models.pretrained import EncoderSpec
from msdf.models.token_arrays import TokenArrays
from msdf.tasks.task import Task


@dataclass(frozen=True)
class EarlierHead:
    """The head of the saved model that a study goes on from."""

    arch: str
    weights: dict[str, np.ndarray]
    outputs: np.ndarray  # for each of the task's outputs, its place among that head's, or -1


@dataclass(frozen=True)
class Inputs:
    """The bulk is arrays, so that the workers of a node share one copy."""

    encoder_spec: EncoderSpec
    task: Task
    tokens: dict[str, TokenArrays]  # by split
    labels: dict[str, np.ndarray]  # train and validation. Test labels never reach a worker.
    folds: np.ndarray | None = None  # each training row's
    earlier_head: EarlierHead | None = None
    probes: dict[Any, Any] = field(default_factory=dict)  # fitted so far on this worker, for later trials

    def of_fold(self, fold: int) -> "Inputs":
        """With that fold for validation, and the others for training."""
        rows = {"train": np.flatnonzero(self.folds != fold), "validation": np.flatnonzero(self.folds == fold)}
        return replace(
            self,
            tokens=self.tokens | {split: self.tokens["train"].select(at) for split, at in rows.items()},
            labels={split: self.labels["train"][at] for split, at in rows.items()},
            folds=None,
            probes=self.probes.setdefault(fold, {}),
        )
