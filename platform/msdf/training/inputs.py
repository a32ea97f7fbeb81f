"""What a trial trains on."""

from dataclasses import dataclass

import numpy as np

from msdf.models.blueprint import Blueprint
from msdf.models.token_arrays import TokenArrays


@dataclass(frozen=True)
class Inputs:
    """Arrays only, so that the workers of a node share one copy."""

    blueprint: Blueprint
    classes: list[str]
    tokens: dict[str, TokenArrays]  # by split
    labels: dict[str, np.ndarray]  # train and validation. Test labels never reach a worker.
