"""A bidirectional LSTM on word vectors learned from scratch."""

from torch import Tensor, nn

from msdf.models.head import Head, classify
from msdf.models.heads.options import LstmOptions
from msdf.models.recurrent import Bidirectional
from msdf.models.tokens import Tokens


class Lstm(Head):
    def __init__(self, width: int, classes: int, options: LstmOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.dropout = nn.Dropout(options.dropout or 0.0)
        self.lstm = Bidirectional(nn.LSTM, width, size)
        self.classify = classify(2 * size, classes, options.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classify(self.lstm(tokens.like(self.dropout(tokens.packed))).max())
