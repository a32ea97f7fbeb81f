"""What a trial trains on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from msdf.models.pretrained import EncoderSpec
from msdf.models.token_arrays import TokenArrays
from msdf.tasks.task import Task


@dataclass(frozen=True)
class Inputs:
    """The bulk is arrays, so that the workers of a node share one copy."""

    encoder_spec: EncoderSpec
    task: Task
    tokens: dict[str, TokenArrays]  # by split
    labels: dict[str, np.ndarray]  # train and validation. Test labels never reach a worker.
    probes: dict[Any, Any] = field(default_factory=dict)  # fitted so far on this worker, for later trials
