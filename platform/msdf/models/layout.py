"""Where each text lies in a batch whose tokens are laid end to end."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """The host need not wait for a GPU's earlier work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Spans(NamedTuple):
    """All that a GPU's attention kernel needs of a layout."""

    bounds: Tensor  # where each text starts, and the last one ends
    longest: int  # or more


class Layout:
    """Lengths stay on the host, so that no index needs an answer from the device."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self.longest = int(lengths.max())
        self.starts = np.cumsum(lengths) - lengths
        self.text_of = np.repeat(np.arange(len(lengths)), lengths)
        self.positions = np.arange(len(self.text_of)) - self.starts[self.text_of]
        self._plans: dict[Any, Any] = {}

    def tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def plan(self, make: Callable[..., T], *arguments: Any) -> T:
        """`make(layout, *arguments)`, worked out once for the batch however many layers ask."""
        key = (make, arguments)
        if key not in self._plans:
            self._plans[key] = make(self, *arguments)
        return self._plans[key]

    @cached_property
    def spans(self) -> Spans:
        return Spans(self.tensor(np.append(self.starts, len(self.positions)).astype(np.int32)), self.longest)

    @cached_property
    def mask(self) -> Tensor:
        return self.tensor(np.arange(self.longest) < self.lengths[:, None])

    @cached_property
    def mirrored(self) -> np.ndarray:
        """For each token, the one at the same distance from the other end of its text."""
        return (self.starts + self.lengths - 1)[self.text_of] - self.positions

    @cached_property
    def _padded_places(self) -> Tensor:
        return self.tensor(self.text_of * self.longest + self.positions)

    def pad(self, packed: Tensor, fill: float = 0) -> Tensor:
        """[tokens, ...] to [texts, longest, ...]."""
        padded = packed.new_full((len(self.lengths) * self.longest, *packed.shape[1:]), fill)
        return padded.index_copy_(0, self._padded_places, packed).unflatten(0, (len(self.lengths), self.longest))

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_places)
