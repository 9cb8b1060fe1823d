"""Att2in and Att2all: Rennie et al., "Self-critical Sequence Training", CVPR 2017."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Packing, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, State, StepOptions
from captioner.models.layers import Dropout, Linear, RowWiseBlock
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import Context, LstmDecoder, Recurrence


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    attention_width: Count = 512  # of additive attention's hidden layer
    attend_everywhere: bool = False  # Att2all: the gates and the output see the image too


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        shape = sizes.features[self.views[0]], settings.width
        self.projection = projection(*shape, 0, settings.feature_norm, relu=False)
        self.decoders.append(_Decoder(settings, sizes))

    def encode(self, features: Features) -> Vectors:
        vectors = features[self.views[0]]
        return vectors.with_rows(self.projection(vectors.rows))


class _MaxoutUpdate(RowWiseBlock):
    def forward(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """`gates` is [rows, 5 x width]: three gates, then the two pieces of the candidate."""
        admit, forget, emit, first, second = gates.chunk(5, -1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * torch.maximum(first, second)
        return emit.sigmoid() * cell.tanh(), cell


class _Decoder(LstmDecoder):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(width := settings.width)
        self.everywhere = settings.attend_everywhere
        self.embedding = WordEmbedding(sizes, width)
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.from_word = Linear(width, 5 * width)
        self.from_hidden = Linear(width, 5 * width, bias=False)
        self.from_image = Linear(width, (5 if self.everywhere else 2) * width, bias=False)
        self.update = _MaxoutUpdate()
        self.dropout = Dropout(settings.dropout)
        self.output = WordScores((2 if self.everywhere else 1) * width, sizes.vocabulary)

    def prepare(self, memory: Vectors) -> Context:
        zeros = memory.rows.new_zeros(memory.packing.groups, self.width)
        return Context(self.attention.source(memory), first=(zeros, zeros))

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.from_word(self.embedding(tokens))

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        attended, weights = self.attention(state["hidden"], context.source, rows)
        total, image = inputs + self.from_hidden(state["hidden"]), self.from_image(attended)
        total = total + nn.functional.pad(image, (total.shape[1] - image.shape[1], 0))
        hidden, cell = self.update(total, state["cell"])
        output = torch.cat([hidden, attended], -1) if self.everywhere else hidden
        return Recurrence({"hidden": hidden, "cell": cell}, output, weights)

    def logits(self, output: Tensor) -> Tensor:
        return self.output(self.dropout(output))
