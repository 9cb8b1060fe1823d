"""The LSTM, and the base of every decoder that is made of LSTMs."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from captioner.data.packing import Packing
from captioner.models.interface import State
from captioner.models.layers.basic import Linear
from captioner.models.layers.compiling import RowWiseBlock
from captioner.models.layers.recurrent_decoder import RecurrentDecoder


class LstmUpdate(RowWiseBlock):
    def forward(
        self, gates: Tensor, cell: Tensor, more_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The new hidden and cell states. The gates, [rows, 4 x width] in torch's order, may come
        in two parts that add up."""
        gates = gates if more_gates is None else gates + more_gates
        admit, forget, candidate, emit = gates.chunk(4, -1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell


class LstmCell(nn.Module):
    """torch's LSTMCell, made of our layers."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_hidden = Linear(inputs, 4 * width), Linear(width, 4 * width)
        self.update = LstmUpdate()
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(width**-0.5), width**-0.5)

    def forward(self, inputs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, cell = state
        return self.update(self.from_input(inputs), cell, self.from_hidden(hidden))


class Context(NamedTuple):
    """What an `LstmDecoder` keeps of its images."""

    source: Any  # of its attention
    summary: Any = None  # [images, ...]: the whole image, as every step reads it
    first: tuple[Tensor, ...] = ()  # each state, [images, width], unless they start at zero
    more: Any = None  # the subclass's own


class LstmDecoder(RecurrentDecoder):
    """Its LSTM's matrix is cut by input. `inputs` gives the part of the gates that the token and
    the image decide, and `recur` adds the recurrent part in `update`."""

    states: tuple[str, ...] = ("hidden", "cell")

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.update: nn.Module = LstmUpdate()

    def start(self, context: Context, rows: Packing) -> State:
        if not context.first:
            return dict.fromkeys(self.states, context.summary.new_zeros(len(rows), self.width))
        first = (value.index_select(0, rows.group) for value in context.first)
        return dict(zip(self.states, first, strict=True))
