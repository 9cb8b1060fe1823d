"""A Transformer's blocks, and its encoder (Vaswani et al. 2017)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor, nn

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.attention import KeysValues, MultiHeadAttention
from captioner.models.layers.basic import Dropout, Linear
from captioner.models.layers.compiling import RowWiseBlock

Attend = Callable[[Tensor], Tensor]  # [rows, width] to [rows, width]


class FeedForward(nn.Sequential, RowWiseBlock):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        activation = nn.ReLU(inplace=True)
        super().__init__(Linear(width, inner), activation, Dropout(dropout), Linear(inner, width))


class AddAndNorm(RowWiseBlock):
    """The residual connection of a post-norm Transformer."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, rows: Tensor, update: Tensor) -> Tensor:
        return self.norm(rows + self.dropout(update))


class EncoderLayer(nn.Module, ABC):
    """A layer says only what it does with its attention; the encoder says what that sees."""

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.attention = MultiHeadAttention(width, heads, attention_dropout)

    @abstractmethod
    def forward(self, rows: Tensor, attend: Attend) -> Tensor:
        """[rows, width] to [rows, width]."""


class TransformerEncoder(nn.ModuleList):
    """`EncoderLayer`s over an image's vectors, which attend to themselves or to an `other` view."""

    def forward(self, vectors: Vectors, other: Vectors | None = None) -> Vectors:
        attentions = [cast(EncoderLayer, layer).attention for layer in self]
        sources = [None] * len(self) if other is None else self.keys_values(attentions, other)
        rows = vectors.rows
        for layer, attention, source in zip(self, attentions, sources, strict=True):
            rows = layer(rows, partial(_attend, attention, source, vectors.packing))
        return vectors.with_rows(rows)

    @staticmethod
    def keys_values(layers: list[MultiHeadAttention], source: Vectors) -> list[KeysValues]:
        return [layer.keys_values(source) for layer in layers]


def _attend(
    attention: MultiHeadAttention, source: KeysValues | None, packing: Packing, rows: Tensor
) -> Tensor:
    queries = Vectors(rows, packing)
    return attention.among(queries) if source is None else attention(queries, source)


def xavier_start(*modules: nn.Module) -> None:
    """Draw every linear layer's matrix anew. Keys and values count as two."""
    for name, layer in (named for module in modules for named in module.named_modules()):
        if isinstance(layer, nn.Linear):
            for matrix in layer.weight.data.chunk(2 if name.endswith("key_value") else 1):
                nn.init.xavier_uniform_(matrix)
