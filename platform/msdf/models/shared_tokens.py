"""Tells an encoder which tokens both texts of a pair have, which few rows are not enough for it to learn."""

import torch
from torch import Tensor, nn

MARKS = "shared_tokens.marks"  # the weight's name in an encoder


def in_both_texts(ids: Tensor, mask: Tensor) -> Tensor:
    """[pairs, longest], padded on the right. A pair's first text ends with the same token as the pair."""
    closing = (ids == ids.gather(1, mask.long().sum(1, keepdim=True) - 1)).long()
    second = closing.cumsum(1) > closing
    keys = 2 * ids + second  # an id with its side
    return ((2 * ids + ~second)[:, :, None] == keys.masked_fill(~mask, -1)[:, None]).any(2)


class SharedTokens(nn.Module):
    """Adds one of two learnt vectors to each word embedding. They start at zero, so the encoder starts as it was."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.marks = nn.Parameter(torch.zeros(2, width))

    @staticmethod
    def flag(ids: Tensor, mask: Tensor) -> Tensor:
        """The ids with a last bit for being shared, so that it goes wherever they are packed, filled up or replayed."""
        return 2 * ids + in_both_texts(ids, mask)

    def forward(self, flagged: Tensor, words: nn.Module) -> Tensor:
        return words(flagged // 2) + nn.functional.embedding(flagged % 2, self.marks)
