"""Up-Down's two LSTMs around any attention, for the models that borrow its decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing
from captioner.models.interface import State, StepOptions
from captioner.models.layers.basic import Dropout, Linear
from captioner.models.layers.lstm import Context, LstmCell, LstmDecoder
from captioner.models.layers.recurrent_decoder import Recurrence


class TopDownMemory(NamedTuple):
    vectors: Any  # what the attention's `source` takes
    summary: Tensor  # [images, summary width]


class TopDownDecoder(LstmDecoder):
    states = ("h1", "c1", "h2", "c2")

    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        score_words: Callable[[Tensor], Tensor],
        attention: nn.Module,
        *,
        width: int,
        summary_width: int,
        attended_width: int,
        input_dropout: float = 0.0,
    ) -> None:
        """`embed` and `score_words` are functions, so that decoders can share those layers.

        `attention` is an `AdditiveAttention`, or has its two methods.
        """
        super().__init__(width)
        self._embed, self._score_words = embed, score_words
        self.word_gates = Linear(width, 4 * width, bias=False)
        self.summary_gates = Linear(summary_width, 4 * width)
        self.recurrent_gates = Linear(2 * width, 4 * width)
        self.attention: Any = attention
        self.dropout = Dropout(input_dropout)
        self.language_lstm = LstmCell(attended_width + width, width)

    def prepare(self, memory: TopDownMemory) -> Context:
        return Context(self.attention.source(memory.vectors), self.summary_gates(memory.summary))

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.word_gates(self._embed(tokens)) + context.summary.index_select(0, images)

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        gates = self.recurrent_gates(torch.cat([state["h2"], state["h1"]], -1))
        h1, c1 = self.update(inputs, state["c1"], gates)
        attended, weights = self.attention(h1, context.source, rows)
        read = self.dropout(torch.cat([attended, h1], -1))
        h2, c2 = self.language_lstm(read, (state["h2"], state["c2"]))
        return Recurrence({"h1": h1, "c1": c1, "h2": h2, "c2": c2}, h2, weights)

    def logits(self, output: Tensor) -> Tensor:
        return self._score_words(output)
