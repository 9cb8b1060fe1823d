"""A decoder that starts with an LSTM of the word and of a vector that it feeds back.

The LSTM's matrix is cut by input, so that only the recurrent part runs at every step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.models.layers.linear import Linear
from captioner.models.layers.lstm import LstmUpdate
from captioner.models.layers.recurrent_decoder import RecurrentDecoder


class Context(NamedTuple):
    source: Any  # of the decoder's attention
    mean: Tensor  # [images, width]; with `reads_mean`, its part of the gates, [images, 4 x width]


class LstmDecoder(RecurrentDecoder):
    def __init__(self, embedding: nn.Module, width: int, *, reads_mean: bool = False) -> None:
        """With `reads_mean`, the image's mean vector is a third input of the LSTM."""
        super().__init__()
        self.embedding, self.width = embedding, width
        self.word_gates = Linear(width, 4 * width, bias=not reads_mean)
        self.mean_gates = Linear(width, 4 * width) if reads_mean else None
        self.recurrent_gates = Linear(2 * width, 4 * width)
        nn.init.uniform_(self.recurrent_gates.weight, -(width**-0.5), width**-0.5)  # as LSTMCell
        self.lstm_update = LstmUpdate()

    def context(self, source: Any, mean: Tensor) -> Context:
        """For `prepare` to give."""
        return Context(source, self.mean_gates(mean) if self.mean_gates else mean)

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        gates = self.word_gates(self.embedding(tokens))
        return gates + context.mean.index_select(0, images) if self.mean_gates else gates

    def lstm(
        self, inputs: Tensor, fed_back: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The new hidden and cell states, each [rows, width] like the old ones and `fed_back`."""
        hidden, cell = state
        gates = self.recurrent_gates(torch.cat([fed_back, hidden], -1))
        return self.lstm_update(inputs, cell, gates)
