"""What recurrent decoders share: a subclass defines one step, and gets teacher forcing."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captioner.data.packing import Packing
from captioner.data.sentences import Sentences
from captioner.models.interface import Decoder, Prediction, State, Step, StepOptions
from captioner.models.layers.launches import launch_bound
from captioner.models.layers.linear import repeated_calls
from captioner.models.layers.lstm import LstmUpdate as LstmUpdate  # outside models import it here


class Recurrence(NamedTuple):
    state: State
    output: Tensor  # [rows, ...], which `logits` reads
    attention: Tensor | None


class RecurrentDecoder(Decoder):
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
        padded = launch_bound(sentences.inputs.device)
        with repeated_calls():
            return (self._padded if padded else self._shrinking)(context, sentences, options)

    def _padded(self, context: Any, sentences: Sentences, options: StepOptions) -> Tensor:
        """Every sentence takes as many steps as the longest."""
        by_sentence, rows = sentences.tokens_by_sentence, sentences.sentences_by_image
        tokens = by_sentence.pad(sentences.inputs).T  # [steps, sentences]
        steps = self.inputs(context, tokens.flatten(), rows.group.repeat(len(tokens)))
        state, outputs = self.start(context, rows), []
        for inputs in steps.split(len(rows)):
            state, output, _ = self.recur(context, state, inputs, rows, options)
            outputs.append(output)
        return by_sentence.pack(torch.stack(outputs, 1))

    def _shrinking(self, context: Any, sentences: Sentences, options: StepOptions) -> Tensor:
        """Longest sentences go first, so the batch shrinks as they end."""
        lengths, device = np.array(sentences.lengths), sentences.inputs.device
        order = np.argsort(-lengths, kind="stable")
        starts = (lengths.cumsum() - lengths)[order]
        counts = [int((lengths > position).sum()) for position in range(lengths.max())]
        by_time = np.concatenate([starts[:count] + at for at, count in enumerate(counts)])
        tokens = torch.from_numpy(by_time).to(device, non_blocking=True)

        everyone = sentences.sentences_by_image
        slots = everyone.index[torch.from_numpy(order).to(device, non_blocking=True)]
        images = sentences.tokens_by_image.group[tokens]
        state = self.start(context, Packing(slots, everyone.groups, everyone.slots))
        outputs = []
        for inputs in self.inputs(context, sentences.inputs[tokens], images).split(counts):
            rows = Packing(slots[: len(inputs)], everyone.groups, everyone.slots)
            if len(inputs) < len(next(iter(state.values()))):
                state = {name: value[: len(inputs)] for name, value in state.items()}
            state, output, _ = self.recur(context, state, inputs, rows, options)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, tokens.argsort())
