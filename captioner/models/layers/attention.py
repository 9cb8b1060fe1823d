"""Attention over packed rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Vectors
from captioner.models.layers import Dropout, Linear


class KeysValues(NamedTuple):
    keys: Tensor  # [groups, heads, n, width / heads]
    values: Tensor
    mask: Tensor | None  # [groups, 1, 1, n]: True where there is a key, or a bias for the scores


# From the newest keys and values, [2, groups, heads, n, width / heads], to all that may be seen.
Remember = Callable[[Tensor], KeysValues]


class DotProductAttention(nn.Module):
    """softmax(Q K^T / √d) V, in each head (Vaswani et al. 2017)."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)

    def forward(self, queries: Tensor, source: KeysValues, causal: bool) -> Tensor:
        """[groups, heads, queries, width / heads], as `queries` is."""
        return self.dropout(self.weights(queries, source, causal)) @ source.values

    def weights(self, queries: Tensor, source: KeysValues, causal: bool = False) -> Tensor:
        """[groups, heads, queries, n], in at least float32."""
        keys, _, mask = source
        scores = (queries @ keys.mT).mul_(keys.shape[-1] ** -0.5)
        if causal:  # A sentence's padding comes after its tokens, so this hides that too.
            scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        elif mask is not None:
            scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        return scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))


class MultiHeadAttention(nn.Module):
    def __init__(
        self, width: int, heads: int, dropout: float, *, project_output: bool = True
    ) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.dot_product = DotProductAttention(dropout)
        self.output = Linear(width, width) if project_output else nn.Identity()

    def queries(self, vectors: Vectors) -> Tensor:
        """[groups, heads, n, width / heads]."""
        padded = vectors.packing.pad(self.query(vectors.rows))
        return padded.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def keys_values(self, source: Vectors) -> KeysValues:
        keys, values = self.split(source.packing.pad(self.key_value(source.rows)))
        return KeysValues(keys, values, key_mask(source.packing))

    def forward(self, queries: Vectors, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[rows, width]. Each group of queries attends to the same group of `source`."""
        return self.merge(self.dot_product(self.queries(queries), source, causal), queries.packing)

    def among(
        self, vectors: Vectors, *, causal: bool = False, remember: Remember | None = None
    ) -> Tensor:
        """Self-attention: each group attends to itself, or to what `remember` makes of it."""
        own = self.keys_values(vectors)
        source = remember(torch.stack([own.keys, own.values])) if remember else own
        return self(vectors, source, causal=causal)

    def weights(self, queries: Vectors, source: KeysValues) -> Tensor:
        """[rows, n], averaged over the heads."""
        return queries.packing.pack(self.dot_product.weights(self.queries(queries), source).mean(1))

    def split(self, padded: Tensor) -> list[Tensor]:
        """[groups, n, parts x width] to parts of [groups, heads, n, width / heads]."""
        parts = padded.unflatten(2, (-1, self.heads, self.width // self.heads))
        return [part.transpose(1, 2) for part in parts.unbind(2)]

    def merge(self, heads: Tensor, rows: Packing) -> Tensor:
        """[groups, heads, n, width / heads] to [rows, width]."""
        return self.output(rows.pack(heads.transpose(1, 2).flatten(2)))


def key_mask(packing: Packing) -> Tensor | None:
    return None if packing.dense else packing.mask[:, None, None]


class AttentionOnAttention(nn.Module):
    """AoA(F, Q) = Linear(N) * sigmoid(Linear(N)), with N = [F; Q] (Huang et al. 2019)."""

    def __init__(self, width: int, input_dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = Dropout(input_dropout)
        self.information_and_gate = Linear(2 * width, 2 * width)

    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        joined = self.dropout(torch.cat([attended, query], -1))
        return functional.glu(self.information_and_gate(joined))


class AdditiveSource(NamedTuple):
    keys: Tensor  # [images, n, attention width]
    values: Tensor  # [images, n, width]
    padding: Tensor  # [images, n]: 0 at a vector, -inf elsewhere


class AdditiveAttention(nn.Module):
    """weights = softmax(w . tanh(W_v v + W_h h)) (Bahdanau et al. 2015)."""

    def __init__(
        self, width: int, attention_width: int, value_width: int = 0, dropout: float = 0.0
    ) -> None:
        """The vectors are `value_width` wide, by default `width`. `dropout` falls on the tanh."""
        super().__init__()
        self.key = Linear(value_width or width, attention_width)
        self.query = Linear(width, attention_width)
        self.dropout = Dropout(dropout)
        self.score = nn.Linear(attention_width, 1)

    def source(self, vectors: Vectors) -> AdditiveSource:
        packing = vectors.packing
        padding = packing.pad(vectors.rows.new_zeros(len(packing)), -math.inf)
        return AdditiveSource(packing.pad(self.key(vectors.rows)), vectors.padded(), padding)

    def forward(
        self, hidden: Tensor, source: AdditiveSource, rows: Packing, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The attended vectors [rows, width] and weights [rows, n]; `extra` joins the tanh."""
        query = self.query(hidden) if extra is None else self.query(hidden) + extra
        weights = self.weights(query, source, rows)
        return rows.pack(rows.pad(weights) @ source.values), weights

    def weights(self, query: Tensor, source: AdditiveSource, rows: Packing) -> Tensor:
        energy = self.dropout((source.keys[rows.group] + query[:, None]).tanh())
        return (self.score(energy).squeeze(-1) + source.padding[rows.group]).softmax(-1)
