"""A stack of layers over an image's vectors, which attend to themselves or to another view."""

from abc import ABC, abstractmethod
from functools import partial
from typing import cast

from torch import Tensor, nn

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.attention import KeysValues, MultiHeadAttention, keys_values_of
from captioner.models.layers.transformer_decoder import Attend


class EncoderLayer(nn.Module, ABC):
    """A layer says only what it does with its attention; the encoder says what that sees."""

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.attention = MultiHeadAttention(width, heads, attention_dropout)

    @abstractmethod
    def forward(self, rows: Tensor, attend: Attend) -> Tensor:
        """[rows, width] to [rows, width]."""


class TransformerEncoder(nn.ModuleList):
    """Of `EncoderLayer`s."""

    def forward(self, vectors: Vectors, other: Vectors | None = None) -> Vectors:
        """Every layer attends to `other`, if it is given."""
        attentions = [cast(EncoderLayer, layer).attention for layer in self]
        sources = [None] * len(self) if other is None else keys_values_of(attentions, other)
        rows = vectors.rows
        for layer, attention, source in zip(self, attentions, sources, strict=True):
            rows = layer(rows, partial(_attend, attention, source, vectors.packing))
        return vectors.with_rows(rows)


def _attend(
    attention: MultiHeadAttention, source: KeysValues | None, packing: Packing, rows: Tensor
) -> Tensor:
    queries = Vectors(rows, packing)
    return attention.among(queries) if source is None else attention(queries, source)
