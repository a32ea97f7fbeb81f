"""A bidirectional GRU, then the `cnn` head."""

from torch import Tensor, nn

from msdf.models.head import Head
from msdf.models.heads.cnn import Cnn
from msdf.models.heads.options import BigruCnnOptions
from msdf.models.recurrent import Bidirectional
from msdf.models.tokens import Tokens


class BigruCnn(Head):
    def __init__(self, width: int, classes: int, options: BigruCnnOptions) -> None:
        super().__init__(width, classes, options)
        size = options.rnn_size or width // 2
        self.gru = Bidirectional(nn.GRU, width, size)
        self.cnn = Cnn(2 * size, classes, options)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.cnn(self.gru(tokens))
