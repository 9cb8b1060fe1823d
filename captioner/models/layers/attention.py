"""Attention over packed rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Vectors


class KeysValues(NamedTuple):
    keys: Tensor  # [groups, heads, n, width / heads]
    values: Tensor
    mask: Tensor | None  # [groups, 1, 1, n], True where there is a key


class MultiHeadAttention(nn.Module):
    def __init__(
        self, width: int, heads: int, dropout: float, *, project_output: bool = True
    ) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width) if project_output else nn.Identity()

    def keys_values(self, source: Vectors) -> KeysValues:
        packing = source.packing
        padded = packing.pad(self.key_value(source.rows))  # [groups, n, 2 x width]
        keys, values = padded.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return KeysValues(keys, values, None if packing.dense else packing.mask[:, None, None])

    def forward(self, queries: Vectors, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[rows, width]. Each group of queries attends to the same group of `source`."""
        attended = functional.scaled_dot_product_attention(
            self._split_queries(queries),
            source.keys,
            source.values,
            # A sentence's padding comes after its words, so the causal mask already hides it.
            attn_mask=None if causal else source.mask,
            is_causal=causal,
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.output(queries.packing.pack(attended.transpose(1, 2).flatten(2)))

    def weights(self, queries: Vectors, source: KeysValues) -> Tensor:
        """[rows, n], averaged over the heads."""
        scores = self._split_queries(queries) @ source.keys.mT / math.sqrt(source.keys.shape[-1])
        if source.mask is not None:
            scores = scores.masked_fill(~source.mask, -math.inf)
        return queries.packing.pack(scores.softmax(-1).mean(1))

    def _split_queries(self, queries: Vectors) -> Tensor:
        padded = queries.packing.pad(self.query(queries.rows))
        return padded.unflatten(2, (self.heads, -1)).transpose(1, 2)


class AttentionOnAttention(nn.Module):
    """AoA(F, Q) = Linear(N) * sigmoid(Linear(N)), with N = [F; Q] (Huang et al. 2019)."""

    def __init__(self, width: int, input_dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(input_dropout)
        self.information_and_gate = nn.Linear(2 * width, 2 * width)

    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        joined = self.dropout(torch.cat([attended, query], -1))
        return functional.glu(self.information_and_gate(joined))


class AdditiveSource(NamedTuple):
    keys: Tensor  # [images, n, attention width]
    values: Tensor  # [images, n, width]
    padding: Tensor  # [images, n]: 0 at a vector, -inf elsewhere


class AdditiveAttention(nn.Module):
    """weights = softmax(w . tanh(W_v v + W_h h)) (Bahdanau et al. 2015)."""

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__()
        self.key = nn.Linear(width, attention_width)
        self.query = nn.Linear(width, attention_width)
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
        energy = source.keys.index_select(0, rows.group).add_(query[:, None]).tanh_()
        scores = self.score(energy).squeeze(-1) + source.padding.index_select(0, rows.group)
        weights = scores.softmax(-1)
        # Grouping the weights by image spares copying its values for each of its sentences.
        return rows.pack(rows.pad(weights) @ source.values), weights
