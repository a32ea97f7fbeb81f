"""BERT's own classifier: the yardstick."""

from torch import Tensor

from msdf.models.head import Head, classify
from msdf.models.heads.options import ClsOptions
from msdf.models.tokens import Tokens


class Cls(Head):
    first_token_only = True

    def __init__(self, width: int, classes: int, options: ClsOptions) -> None:
        super().__init__(width, classes, options)
        self.classify = classify(width, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(tokens.first)
