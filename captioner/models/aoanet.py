"""AoANet: Huang et al., "Attention on Attention for Image Captioning", ICCV 2019."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Packing, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Heads, Rate, State, StepOptions
from captioner.models.layers import Dropout, Linear, RowWiseBlock
from captioner.models.layers.attention import AttentionOnAttention, MultiHeadAttention
from captioner.models.layers.embedding import WordScores, rectified_embedding
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import Context, LstmDecoder, Recurrence


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    width: Count = 1024
    heads: Heads = 8  # of attention; they must divide the width
    encoder_layers: Count = 6  # over the image
    attention_dropout: Rate = 0.1  # on its weights, and the refiner's residual branches
    gate_dropout: Rate = 0.3  # on the input of the refiner's AoA gate


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        shape = sizes.features[self.views[0]], settings.width
        self.projection = projection(*shape, settings.dropout, settings.feature_norm)
        layer = _RefinerLayer(settings)  # As in the authors' code, all start alike.
        self.refiner = nn.Sequential(
            *(copy.deepcopy(layer) for _ in range(settings.encoder_layers))
        )
        self.norm = _UnbiasedLayerNorm(settings.width)
        self.decoders.append(_Decoder(settings, sizes))

    def encode(self, features: Features) -> Vectors:
        vectors = features[self.views[0]]
        refined = self.refiner(vectors.with_rows(self.projection(vectors.rows)))
        return refined.with_rows(self.norm(refined.rows))


class _UnbiasedLayerNorm(nn.LayerNorm, RowWiseBlock):
    """The authors' own: it divides by the unbiased deviation plus 1e-6."""

    def forward(self, input: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(input.float(), -1, keepdim=True)
        return (input - mean) / (deviation + 1e-6) * self.weight + self.bias


def _attention(settings: Settings) -> MultiHeadAttention:
    return MultiHeadAttention(
        settings.width, settings.heads, settings.attention_dropout, project_output=False
    )


class _RefinerLayer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.norm = _UnbiasedLayerNorm(settings.width)
        self.attention = _attention(settings)
        self.gate = AttentionOnAttention(settings.width, settings.gate_dropout)
        self.dropout = Dropout(settings.attention_dropout)

    def forward(self, vectors: Vectors) -> Vectors:
        normed = vectors.with_rows(self.norm(vectors.rows))
        attended = self.attention.among(normed)
        return vectors.with_rows(vectors.rows + self.dropout(self.gate(attended, normed.rows)))


class _Decoder(LstmDecoder):
    states = ("hidden", "cell", "gated")

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(width := settings.width)
        self.embedding = rectified_embedding(sizes, width, settings.dropout)
        self.word_gates = Linear(width, 4 * width)
        self.recurrent_gates = Linear(2 * width, 4 * width)
        nn.init.uniform_(self.recurrent_gates.weight, -(width**-0.5), width**-0.5)  # as LSTMCell
        self.norm = _UnbiasedLayerNorm(width)
        self.attention = _attention(settings)
        self.gate = AttentionOnAttention(width)
        self.dropout = Dropout(settings.dropout)
        self.output = WordScores(width, sizes.vocabulary)

    def prepare(self, memory: Vectors) -> Context:
        return Context(self.attention.keys_values(memory), memory.mean())

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.word_gates(self.embedding(tokens))

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        seen = context.summary.index_select(0, rows.group) + self.dropout(state["gated"])
        gates = self.recurrent_gates(torch.cat([seen, state["hidden"]], -1))
        hidden, cell = self.update(inputs, state["cell"], gates)
        query = Vectors(self.norm(hidden), rows)
        gated = self.gate(self.attention(query, context.source), hidden)
        weights = self.attention.weights(query, context.source) if options.attention else None
        return Recurrence({"hidden": hidden, "cell": cell, "gated": gated}, gated, weights)

    def logits(self, output: Tensor) -> Tensor:
        return self.output(self.dropout(output))
