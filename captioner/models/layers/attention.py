"""Attention over packed rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.dropout import Dropout, dropout
from captioner.models.layers.linear import Linear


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
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.output = Linear(width, width) if project_output else nn.Identity()

    def keys_values(self, source: Vectors) -> KeysValues:
        packing = source.packing
        padded = packing.pad(self.key_value(source.rows))  # [groups, n, 2 x width]
        keys, values = padded.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        return KeysValues(keys, values, None if packing.dense else packing.mask[:, None, None])

    def forward(self, queries: Vectors, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[rows, width]. Each group of queries attends to the same group of `source`."""
        split, probability = self._split_queries(queries), self.dropout if self.training else 0.0
        # A sentence's padding comes after its words, so the causal mask already hides it.
        mask = None if causal else source.mask
        if split.device.type == "cpu" and split.requires_grad:
            # The CPU's fused kernel is made for long sequences, and is slow to train short ones.
            weights = _attention_weights(split, source.keys, mask, causal)
            attended = dropout(weights, probability) @ source.values
        else:
            attended = functional.scaled_dot_product_attention(
                split, source.keys, source.values, mask, probability, causal
            )
        return self.output(queries.packing.pack(attended.transpose(1, 2).flatten(2)))

    def weights(self, queries: Vectors, source: KeysValues) -> Tensor:
        """[rows, n], averaged over the heads."""
        weights = _attention_weights(self._split_queries(queries), source.keys, source.mask)
        return queries.packing.pack(weights.mean(1))

    def _split_queries(self, queries: Vectors) -> Tensor:
        padded = queries.packing.pad(self.query(queries.rows))
        return padded.unflatten(2, (self.heads, -1)).transpose(1, 2)


def _attention_weights(
    queries: Tensor, keys: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """[groups, heads, queries, n]."""
    scores = (queries @ keys.mT).mul_(keys.shape[-1] ** -0.5)
    if causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf)
    return scores.softmax(-1)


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
    keys: Tensor  # [images, n, attention width], doubled
    values: Tensor  # [images, n, width]
    padding: Tensor  # [images, n]: 0 at a vector, -inf elsewhere


class AdditiveAttention(nn.Module):
    """weights = softmax(w . tanh(W_v v + W_h h)) (Bahdanau et al. 2015).

    tanh(x) = 2 sigmoid(2x) - 1, the softmax ignores the constant, and a sigmoid is much cheaper.
    """

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__()
        self.key = Linear(width, attention_width)
        self.query = Linear(width, attention_width)
        self.score = nn.Linear(attention_width, 1)

    def source(self, vectors: Vectors) -> AdditiveSource:
        packing = vectors.packing
        padding = packing.pad(vectors.rows.new_zeros(len(packing)), -math.inf)
        return AdditiveSource(packing.pad(2 * self.key(vectors.rows)), vectors.padded(), padding)

    def forward(
        self, hidden: Tensor, source: AdditiveSource, rows: Packing, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The attended vectors [rows, width] and weights [rows, n]; `extra` joins the tanh."""
        query = self.query(hidden) if extra is None else self.query(hidden) + extra
        energy = source.keys.index_select(0, rows.group).add_(query[:, None], alpha=2).sigmoid_()
        scores = 2 * self.score(energy).squeeze(-1)
        weights = (scores + source.padding.index_select(0, rows.group)).softmax(-1)
        # Grouping the weights by image spares copying its values for each of its sentences.
        return rows.pack(rows.pad(weights) @ source.values), weights
