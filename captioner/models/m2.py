"""M²: the encoder attends to learned memories, and the decoder to every layer of the encoder.

Cornia et al., "Meshed-Memory Transformer for Image Captioning", CVPR 2020, as in the authors' code.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.packing import Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Heads, Rate
from captioner.models.layers import Linear
from captioner.models.layers.attention import KeysValues, MultiHeadAttention
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.transformer import (
    AddAndNorm,
    Attend,
    DecoderLayer,
    FeedForward,
    TransformerDecoder,
    xavier_start,
)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    heads: Heads = 8  # of attention; they must divide the width
    encoder_layers: Count = 3  # over the image
    decoder_layers: Count = 3  # in each decoder
    inner_width: Count = 2048  # of the feed-forward blocks
    memories: Count = 40  # keys and values, in each encoder layer
    dropout: Rate = 0.1
    output_bias: bool = False  # in the layer that scores words


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width = settings.width
        shape = sizes.features[self.views[0]], width
        self.projection = projection(*shape, settings.dropout, settings.feature_norm)
        self.norm = nn.LayerNorm(width)
        self.encoder = nn.ModuleList(
            _EncoderLayer(settings) for _ in range(settings.encoder_layers)
        )
        xavier = (2 / (sizes.vocabulary + width)) ** 0.5
        self.embedding = WordEmbedding(sizes, width, std=xavier)
        stack = [_DecoderLayer(settings) for _ in range(settings.decoder_layers)]
        output = WordScores(width, sizes.vocabulary, bias=settings.output_bias)
        parts = self.embedding.forward, stack, output
        self.decoders.append(TransformerDecoder(*parts, 0, scale=1, first_position=1))
        xavier_start(self.projection, self.encoder, self.decoders)

    def encode(self, features: Features) -> Vectors:
        """Its rows are [total, encoder layers, width]."""
        vectors = features[self.views[0]]
        vectors, levels = vectors.with_rows(self.norm(self.projection(vectors.rows))), []
        for layer in self.encoder:
            vectors = layer(vectors)
            levels.append(vectors.rows)
        return vectors.with_rows(torch.stack(levels, 1))


class _MemoryAttention(MultiHeadAttention):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, 0)
        # Xavier's, as the authors' get.
        bound = math.sqrt(6 / ((settings.memories + 1) * settings.width))
        shape = 2, settings.memories, settings.width
        self.memories = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

    def keys_values(self, source: Vectors) -> KeysValues:
        """The memories follow the regions, and are never masked."""
        keys, values, mask = super().keys_values(source)
        count = self.memories.shape[1]
        learned = self.memories.unflatten(2, (self.heads, -1)).transpose(1, 2).to(keys.dtype)
        learned = learned[:, None].expand(-1, len(keys), -1, -1, -1)
        return KeysValues(
            torch.cat([keys, math.sqrt(keys.shape[-1]) * learned[0]], 2),
            torch.cat([values, math.sqrt(count) * learned[1]], 2),
            None if mask is None else functional.pad(mask, (0, count), value=True),
        )


class _EncoderLayer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.attention = _MemoryAttention(settings)
        self.feed_forward = FeedForward(settings.width, settings.inner_width, settings.dropout)
        self.adds = nn.ModuleList(AddAndNorm(settings.width, settings.dropout) for _ in range(2))

    def forward(self, vectors: Vectors) -> Vectors:
        rows = self.adds[0](vectors.rows, self.attention.among(vectors))
        return vectors.with_rows(self.adds[1](rows, self.feed_forward(rows)))


class _MeshedAttention(MultiHeadAttention):
    """One attention over each level of the encoder. The levels are computed as further heads."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, 0, project_output=False)
        self._levels = settings.encoder_layers
        self.level_output = Linear(settings.width, settings.width)

    def keys_values(self, source: Vectors) -> KeysValues:
        by_level = super().keys_values
        levels = [by_level(source.with_rows(rows)) for rows in source.rows.unbind(1)]
        keys, values = (torch.cat([level[part] for level in levels], 1) for part in range(2))  # type: ignore[misc]
        return KeysValues(keys, values, levels[0].mask)

    def forward(self, queries: Vectors, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[rows x levels, width]."""
        return self.level_output(super().forward(queries, source).reshape(-1, self.width))

    def queries(self, vectors: Vectors) -> Tensor:
        return super().queries(vectors).repeat(1, self._levels, 1, 1)


class _DecoderLayer(DecoderLayer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.width, settings.heads, 0)
        width = settings.width
        self.image_attention = _MeshedAttention(settings)
        self.gates = nn.ModuleList(Linear(2 * width, width) for _ in range(settings.encoder_layers))
        self.feed_forward = FeedForward(width, settings.inner_width, settings.dropout)
        self.adds = nn.ModuleList(AddAndNorm(width, settings.dropout) for _ in range(3))

    def forward(self, rows: Tensor, attend_to_tokens: Attend, attend_to_image: Attend) -> Tensor:
        rows = self.adds[0](rows, attend_to_tokens(rows))
        attended = attend_to_image(rows).unflatten(0, (len(rows), -1))
        levels = [self.adds[1](rows, level) for level in attended.unbind(1)]
        gated = [
            gate(torch.cat([rows, level], -1)).sigmoid() * level
            for gate, level in zip(self.gates, levels, strict=True)
        ]
        meshed = sum(gated[1:], gated[0]) / math.sqrt(len(gated))
        return self.adds[2](meshed, self.feed_forward(meshed))
