"""What recurrent decoders share: a subclass defines one step, and gets teacher forcing."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing
from captioner.data.sentences import Sentences
from captioner.models.interface import Decoder, Prediction, State, Step, StepOptions


class Recurrence(NamedTuple):
    state: State
    output: Tensor  # [rows, ...], which `logits` reads
    attention: Tensor | None


class RecurrentDecoder(Decoder):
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
