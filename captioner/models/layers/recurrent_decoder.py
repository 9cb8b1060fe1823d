"""Recurrent decoders: the base, the LSTM, and the two decoders that several papers borrow."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing, Sentences
from captioner.models.interface import Decoder, Prediction, Sizes, State, Step, StepOptions
from captioner.models.layers import Dropout, Linear, RowWiseBlock
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.embedding import WordEmbedding, WordScores


class Recurrence(NamedTuple):
    state: State
    output: Tensor  # [rows, ...], which `logits` reads
    attention: Tensor | None


class RecurrentDecoder(Decoder):
    """A subclass defines one step, and gets teacher forcing."""

    def __init__(self) -> None:
        super().__init__()
        self.teacher_forcing = TeacherForcing()

    @abstractmethod
    def inputs(self, context: Any, tokens: Tensor, images: Tensor) -> Tensor:
        """[n, ...]: the work that needs no recurrence, done for all positions at once."""

    @abstractmethod
    def recur(
        self, context: Any, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        """One step of the recurrence."""

    @abstractmethod
    def logits(self, output: Tensor) -> Tensor:
        """[n, vocabulary], also for all positions at once."""

    def forward(self, context: Any, sentences: Sentences) -> Prediction:
        return Prediction(self.logits(self.unroll(context, sentences, StepOptions())))

    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        done = self.recur(context, state, self.inputs(context, tokens, rows.group), rows, options)
        return Step(self.logits(done.output).float().log_softmax(-1), done.state, done.attention)

    def unroll(self, context: Any, sentences: Sentences, options: StepOptions) -> Tensor:
        """Every token's output."""
        return self.teacher_forcing(self, context, sentences, options)


class TeacherForcing(nn.Module):
    """The loop over positions. Every sentence takes as many steps as the longest."""

    def forward(
        self, decoder: RecurrentDecoder, context: Any, sentences: Sentences, options: StepOptions
    ) -> Tensor:
        by_sentence, rows = sentences.tokens_by_sentence, sentences.sentences_by_image
        tokens = by_sentence.pad(sentences.inputs).T  # [steps, sentences]
        steps = decoder.inputs(context, tokens.flatten(), rows.group.repeat(len(tokens)))
        state, outputs = decoder.start(context, rows), []
        for inputs in steps.split(len(rows)):
            state, output, _ = decoder.recur(context, state, inputs, rows, options)
            outputs.append(output)
        return by_sentence.pack(torch.stack(outputs, 1))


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


class AttentiveLstm(LstmDecoder):
    """One LSTM that reads the token, and what its last state attends to (Xu et al. 2015)."""

    def __init__(
        self, sizes: Sizes, width: int, attention_width: int, features: int, dropout: float
    ) -> None:
        super().__init__(width)
        self.embedding = WordEmbedding(sizes, width)
        self.attention = AdditiveAttention(width, attention_width, features)
        self.from_word = Linear(width, 4 * width)
        self.from_hidden = Linear(width, 4 * width)
        self.from_image = Linear(features, 4 * width)
        self.dropout = Dropout(dropout)
        self.output = WordScores(width, sizes.vocabulary)

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.from_word(self.embedding(tokens))

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        attended, weights = self.attention(state["hidden"], context.source, rows)
        gates = self.from_hidden(state["hidden"]) + self.from_image(attended)
        hidden, cell = self.update(inputs, state["cell"], gates)
        hidden = self.dropout(hidden)  # which is both carried on and read out
        return Recurrence({"hidden": hidden, "cell": cell}, hidden, weights)

    def logits(self, output: Tensor) -> Tensor:
        return self.output(output)


class TopDownMemory(NamedTuple):
    vectors: Any  # what the attention's `source` takes
    summary: Tensor  # [images, summary width]


class TopDownDecoder(LstmDecoder):
    """Up-Down's two LSTMs around any attention."""

    states = ("h1", "c1", "h2", "c2")

    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        score_words: Callable[[Tensor], Tensor],
        width: int,
        summary_width: int,
        attention: nn.Module,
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
