"""Attention over packed rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.dropout import Dropout, dropout
from captioner.models.layers.launches import aligned, launch_bound
from captioner.models.layers.linear import Linear, cast_like, fused


class KeysValues(NamedTuple):
    keys: Tensor  # [groups, heads, n, width / heads]
    values: Tensor
    mask: Tensor | None  # [groups, 1, 1, n]: True where there is a key, or its `attention_bias`


# From the newest keys and values, [2, groups, heads, n, width / heads], to all that may be seen.
Remember = Callable[[Tensor], KeysValues]


class MultiHeadAttention(nn.Module):
    def __init__(
        self, width: int, heads: int, dropout: float, *, project_output: bool = True
    ) -> None:
        super().__init__()
        self.width, self.heads, self.dropout = width, heads, dropout
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.output = Linear(width, width) if project_output else nn.Identity()

    def keys_values(self, source: Vectors) -> KeysValues:
        padded = source.packing.pad(self.key_value(source.rows))  # [groups, n, 2 x width]
        if launch_bound(padded.device):
            keys, values = self._split(padded)
        else:  # A CPU multiplies faster by a copy that has each head in one piece.
            keys, values = self._by_part(padded).contiguous()
        return KeysValues(keys, values, _mask(source.packing))

    def forward(self, queries: Vectors, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[rows, width]. Each group of queries attends to the same group of `source`."""
        return self._attend(self._split_queries(queries), source, queries.packing, causal)

    def among(
        self, vectors: Vectors, *, causal: bool = False, remember: Remember | None = None
    ) -> Tensor:
        """Self-attention: each group attends to itself, or to what `remember` makes of it."""
        # Joining the weights is a copy, which a CPU wins back only over the words of a search.
        if not (self.fusable and (remember or launch_bound(vectors.rows.device))):
            own = self.keys_values(vectors)
            source = remember(torch.stack([own.keys, own.values])) if remember else own
            return self(vectors, source, causal=causal)
        padded = vectors.packing.pad(fused((self.query, self.key_value), vectors.rows))
        if remember:
            parts = self._by_part(padded)
            queries, source = parts[0], remember(parts[1:])
        else:
            queries, keys, values = self._split(padded)
            source = KeysValues(keys, values, None if causal else _mask(vectors.packing))
        return self._attend(queries, source, vectors.packing, causal)

    def weights(self, queries: Vectors, source: KeysValues) -> Tensor:
        """[rows, n], averaged over the heads."""
        weights = _attention_weights(self._split_queries(queries), source.keys, source.mask)
        return queries.packing.pack(weights.mean(1))

    @property
    def fusable(self) -> bool:
        """Whether its projections may be merged, which passes by a subclass's own methods."""
        plain = type(self.query) is Linear and type(self.key_value) is Linear
        return plain and type(self) is MultiHeadAttention

    def _by_part(self, padded: Tensor) -> Tensor:
        """[groups, n, parts x width] to [parts, groups, heads, n, width / heads]."""
        heads = padded.view(*padded.shape[:2], -1, self.heads, self.width // self.heads)
        return heads.permute(2, 0, 3, 1, 4)

    def _split(self, padded: Tensor) -> list[Tensor]:
        """Those parts, taken so that their gradients come together with a single copy."""
        heads = padded.view(*padded.shape[:2], -1, self.heads, self.width // self.heads)
        return [part.transpose(1, 2) for part in heads.unbind(2)]

    def _split_queries(self, queries: Vectors) -> Tensor:
        padded = queries.packing.pad(self.query(queries.rows))
        return padded.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _attend(self, queries: Tensor, source: KeysValues, rows: Packing, causal: bool) -> Tensor:
        probability = self.dropout if self.training else 0.0
        # A sentence's padding comes after its words, so the causal mask already hides it.
        mask = None if causal else source.mask
        if queries.device.type == "cpu":  # Its fused kernel is slow on short sequences.
            weights = _attention_weights(queries, source.keys, mask, causal)
            attended = dropout(weights, probability) @ source.values
        else:
            attended = _fused_attention(
                queries, source.keys, source.values, mask, probability, causal
            )
        return self.output(rows.pack(attended.transpose(1, 2).flatten(2)))


def keys_values_of(attentions: Sequence[MultiHeadAttention], source: Vectors) -> list[KeysValues]:
    """Each attention's `keys_values` of one source; on an accelerator, from one product."""
    first = attentions[0]
    alike = all(a.fusable and (a.width, a.heads) == (first.width, first.heads) for a in attentions)
    if not (alike and launch_bound(source.rows.device)):
        return [attention.keys_values(source) for attention in attentions]
    projected = fused(tuple(attention.key_value for attention in attentions), source.rows)
    parts, mask = first._split(source.packing.pad(projected)), _mask(source.packing)
    bias = None if mask is None else attention_bias(mask, projected.dtype)
    return [KeysValues(k, v, bias) for k, v in zip(parts[::2], parts[1::2], strict=True)]


def attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `mask` is True and -inf elsewhere. torch would make this anew at every call."""
    keys = mask.shape[-1]
    shape = *mask.shape[:-1], aligned(keys)
    return mask.new_full(shape, -math.inf, dtype=dtype)[..., :keys].masked_fill_(mask, 0)


def _mask(packing: Packing) -> Tensor | None:
    return None if packing.dense else packing.mask[:, None, None]


def _fused_attention(queries: Tensor, *others: Any) -> Tensor:
    """torch's, but never by cuDNN, which builds a plan for each new shape, where ours change with
    every batch, and is reported to give NaN gradients under a mask."""
    switched = queries.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
    if switched:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return functional.scaled_dot_product_attention(queries, *others)
    finally:
        if switched:
            torch.backends.cuda.enable_cudnn_sdp(True)


def _attention_weights(
    queries: Tensor, keys: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """[groups, heads, queries, n]."""
    scores = (queries @ keys.mT).mul_(keys.shape[-1] ** -0.5)
    if causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    # A CPU's softmax of short rows is several times slower in half precision.
    return scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))


class AttentionOnAttention(nn.Module):
    """AoA(F, Q) = Linear(N) * sigmoid(Linear(N)), with N = [F; Q] (Huang et al. 2019)."""

    def __init__(self, width: int, input_dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = Dropout(input_dropout)
        self.information_and_gate = Linear(2 * width, 2 * width)

    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        joined = self.dropout(torch.cat([attended, cast_like(query, attended)], -1))
        return functional.glu(self.information_and_gate(joined))


class AdditiveSource(NamedTuple):
    keys: Tensor  # [images, n, attention width], doubled
    values: Tensor  # [images, n, width]
    padding: Tensor  # [images, n]: 0 at a vector, -inf elsewhere


class AdditiveAttention(nn.Module):
    """weights = softmax(w . tanh(W_v v + W_h h)) (Bahdanau et al. 2015).

    tanh(x) = 2 sigmoid(2x) - 1, the softmax ignores the constant, and a sigmoid is much cheaper.
    """

    def __init__(
        self, width: int, attention_width: int, value_width: int = 0, dropout: float = 0.0
    ) -> None:
        """The vectors are `value_width` wide, by default `width`. `dropout` falls on the tanh."""
        super().__init__()
        self._dropout = dropout
        self.key = Linear(value_width or width, attention_width)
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
        if rows.dense:  # [images, sentences, n, attention width], by broadcasting
            energy = torch.add(source.keys[:, None], rows.pad(query)[:, :, None], alpha=2)
            padding = source.padding[:, None]
        else:
            energy = source.keys.index_select(0, rows.group).add_(query[:, None], alpha=2)
            padding = source.padding.index_select(0, rows.group)
        energy = energy.sigmoid_()
        if self.training and self._dropout:
            energy = dropout(energy - 0.5, self._dropout)
        scores = self.score(energy).squeeze(-1)
        weights = torch.add(padding, scores, alpha=2).softmax(-1).flatten(0, -2)
        # Grouping the weights by image spares copying its values for each of its sentences.
        return rows.pack(rows.pad(weights) @ source.values), weights
