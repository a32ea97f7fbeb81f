"""A packed batch: the real tokens of its texts laid end to end, without padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without waiting for its queued work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Spans(NamedTuple):
    """The texts' boundaries, in the form that FlashAttention takes."""

    bounds: Tensor  # where each text starts, and the last one ends
    longest: int  # at least the longest text's length


class Layout:
    """Where each text lies in a packed batch. Indices are computed in NumPy, so they never wait for the device."""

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
        """Caches `make(layout, *arguments)`, so that all layers share one result."""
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


@dataclass(frozen=True)
class Tokens:
    """What a head reads: one vector for each real token of a batch."""

    packed: Tensor  # [tokens, width], text after text
    layout: Layout

    @property
    def padded(self) -> Tensor:
        """[texts, longest, width], zero beyond each text's end."""
        return self.layout.pad(self.packed)

    @property
    def mask(self) -> Tensor:
        """[texts, longest], true at real tokens."""
        return self.layout.mask

    @property
    def first(self) -> Tensor:
        return self._at(self.layout.starts)

    @property
    def last(self) -> Tensor:
        return self._at(self.layout.starts + self.layout.lengths - 1)

    def mean(self) -> Tensor:
        return self.padded.sum(1) / self.layout.tensor(self.layout.lengths[:, None])

    def max(self) -> Tensor:
        return self.layout.pad(self.packed, -torch.inf).max(1).values

    def like(self, packed: Tensor) -> "Tokens":
        """The same tokens with other vectors."""
        return type(self)(packed, self.layout)

    def select(self, keep: np.ndarray) -> "Tokens":
        """The tokens where `keep` is true. Each text must keep at least one."""
        lengths = np.bincount(self.layout.text_of[keep], minlength=len(self.layout.lengths))
        return Tokens(self._at(np.flatnonzero(keep)), Layout(lengths, self.layout.device))

    def sliced(self, start: int, step: int = 1) -> "Tokens":
        """`[start::step]` of each text. Unlike `select`, it can be exported."""
        positions = self.layout.positions
        return self.select((positions >= start) & ((positions - start) % step == 0))

    def windows(self, before: int, after: int, fill: float = 0) -> Tensor:
        """[tokens, before + 1 + after, width]: each token among its neighbours, with `fill` outside its text."""
        outside = self.packed.new_full((1, self.packed.shape[1]), fill)
        places = self.layout.plan(_neighbours, before, after)
        return torch.cat([self.packed, outside]).index_select(0, places).unflatten(0, (len(self.packed), -1))

    def _at(self, places: np.ndarray) -> Tensor:
        return self.packed.index_select(0, self.layout.tensor(places))


def _neighbours(layout: Layout, before: int, after: int) -> Tensor:
    shifts, count = np.arange(-before, after + 1), len(layout.positions)
    positions = layout.positions[:, None] + shifts
    inside = (positions >= 0) & (positions < layout.lengths[layout.text_of, None])
    return layout.tensor(np.where(inside, np.arange(count)[:, None] + shifts, count).ravel())
