"""What a head reads: one vector for each real token of a batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from msdf.models.layout import Layout


@dataclass(frozen=True)
class Tokens:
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
        """Other vectors for the same tokens."""
        return Tokens(packed, self.layout)

    def select(self, keep: np.ndarray) -> "Tokens":
        """The tokens where `keep` is true. Each text must keep at least one."""
        lengths = np.bincount(self.layout.text_of[keep], minlength=len(self.layout.lengths))
        return Tokens(self._at(np.flatnonzero(keep)), Layout(lengths, self.layout.device))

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
