"""An LSTM's update as one CUDA kernel in place of ten, and teacher forcing without padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.data.packing import Packing, Sentences
from captioner.devices import launch_bound
from captioner.models.fast.linear import repeated_calls
from captioner.models.interface import StepOptions
from captioner.models.layers.recurrent_decoder import LstmUpdate, RecurrentDecoder, TeacherForcing
from extract.kernels.torch_private import fused_lstm_cell, usable


class FastLstmUpdate(LstmUpdate):
    def forward(
        self, gates: Tensor, cell: Tensor, more_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        fusable = gates.is_cuda and not torch.compiler.is_compiling()
        if fusable and usable(_lstm_probe, gates.device, gates.dtype):
            more_gates = torch.zeros_like(gates) if more_gates is None else more_gates
            return fused_lstm_cell(gates, more_gates, cell)
        return super().forward(gates, cell, more_gates)


def _lstm_probe(device: torch.device, dtype: torch.dtype) -> None:
    made_up = torch.arange(54, device=device).sin().to(dtype).view(2, 27)
    gates, more_gates, cell = (part.contiguous() for part in made_up.split(12, 1))
    found, plain = fused_lstm_cell(gates, more_gates, cell), LstmUpdate()(gates, cell, more_gates)
    torch.testing.assert_close(found, plain, atol=0.03, rtol=0, check_dtype=False)


class FastTeacherForcing(TeacherForcing):
    @repeated_calls()
    def forward(
        self, decoder: RecurrentDecoder, context: Any, sentences: Sentences, options: StepOptions
    ) -> Tensor:
        """On a CPU the longest sentences go first, so the batch shrinks as they end."""
        if launch_bound(sentences.inputs.device):
            return super().forward(decoder, context, sentences, options)
        lengths = np.array(sentences.lengths)
        order = np.argsort(-lengths, kind="stable")
        starts = (lengths.cumsum() - lengths)[order]
        counts = [int((lengths > position).sum()) for position in range(lengths.max())]
        by_time = torch.from_numpy(np.concatenate([starts[:n] + t for t, n in enumerate(counts)]))

        everyone = sentences.sentences_by_image
        slots = everyone.index[torch.from_numpy(order)]
        images = sentences.tokens_by_image.group[by_time]
        state = decoder.start(context, Packing(slots, everyone.groups, everyone.slots))
        outputs = []
        for inputs in decoder.inputs(context, sentences.inputs[by_time], images).split(counts):
            rows = Packing(slots[: len(inputs)], everyone.groups, everyone.slots)
            if len(inputs) < len(next(iter(state.values()))):
                state = {name: value[: len(inputs)] for name, value in state.items()}
            state, output, _ = decoder.recur(context, state, inputs, rows, options)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, by_time.argsort())
