"""Attention in fewer kernels on an accelerator, and with less arithmetic on a CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from captioner.data.packing import Packing, Vectors
from captioner.devices import aligned, launch_bound
from captioner.models.fast.linear import FastLinear, cast_like, fused
from captioner.models.layers.attention import (
    AdditiveAttention,
    AdditiveSource,
    AttentionOnAttention,
    DotProductAttention,
    KeysValues,
    MultiHeadAttention,
    Remember,
    key_mask,
)


class FastDotProduct(DotProductAttention):
    def forward(self, queries: Tensor, source: KeysValues, causal: bool) -> Tensor:
        """torch's fused kernel, but never cuDNN's, which builds a plan for each new shape, where
        ours change with every batch, and is reported to give NaN gradients under a mask."""
        if queries.is_cpu:  # There it is slow on short sequences.
            return super().forward(queries, source, causal)
        mask, dropout = None if causal else source.mask, self.dropout.p if self.training else 0.0
        switched = queries.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
        if switched:
            torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return functional.scaled_dot_product_attention(
                queries, source.keys, source.values, mask, dropout, causal
            )
        finally:
            if switched:
                torch.backends.cuda.enable_cudnn_sdp(True)


class FastMultiHead(MultiHeadAttention):
    def keys_values(self, source: Vectors) -> KeysValues:
        if launch_bound(source.rows.device):
            return super().keys_values(source)
        # A CPU multiplies faster by a copy that has each head in one piece.
        keys, values = self._by_part(source.packing.pad(self.key_value(source.rows))).contiguous()
        return KeysValues(keys, values, key_mask(source.packing))

    def among(
        self, vectors: Vectors, *, causal: bool = False, remember: Remember | None = None
    ) -> Tensor:
        """Queries, keys and values come from one product."""
        # Joining the weights is a copy, which a CPU wins back only over the steps of a search.
        if not (_fusable(self) and (remember or launch_bound(vectors.rows.device))):
            return super().among(vectors, causal=causal, remember=remember)
        padded = vectors.packing.pad(fused((self.query, self.key_value), vectors.rows))
        if remember:
            parts = self._by_part(padded)
            queries, source = parts[0], remember(parts[1:])
        else:
            queries, keys, values = self.split(padded)
            source = KeysValues(keys, values, None if causal else key_mask(vectors.packing))
        return self.merge(self.dot_product(queries, source, causal), vectors.packing)

    def _by_part(self, padded: Tensor) -> Tensor:
        """The parts of `split`, as one tensor."""
        parts = padded.unflatten(2, (-1, self.heads, self.width // self.heads))
        return parts.permute(2, 0, 3, 1, 4)


def keys_values_of(layers: Sequence[MultiHeadAttention], source: Vectors) -> list[KeysValues]:
    """Each layer's `keys_values` of one source; on an accelerator, from one product."""
    first = layers[0]
    alike = all(_fusable(a) and (a.width, a.heads) == (first.width, first.heads) for a in layers)
    if not (alike and launch_bound(source.rows.device)):
        return [layer.keys_values(source) for layer in layers]
    projected = fused(tuple(layer.key_value for layer in layers), source.rows)
    parts, mask = first.split(source.packing.pad(projected)), key_mask(source.packing)
    bias = None if mask is None else attention_bias(mask, projected.dtype)
    return [KeysValues(k, v, bias) for k, v in zip(parts[::2], parts[1::2], strict=True)]


def attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `mask` is True and -inf elsewhere. torch would make this anew at every call."""
    keys = mask.shape[-1]
    shape = *mask.shape[:-1], aligned(keys)
    return mask.new_full(shape, -math.inf, dtype=dtype)[..., :keys].masked_fill_(mask, 0)


def _fusable(layer: MultiHeadAttention) -> bool:
    """Merging the projections would pass by whatever a model has put in their place."""
    return type(layer) is FastMultiHead and type(layer.query) is type(layer.key_value) is FastLinear


class FastAttentionOnAttention(AttentionOnAttention):
    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        return super().forward(attended, cast_like(query, attended))


class FastAdditive(AdditiveAttention):
    """tanh(x) = 2 sigmoid(2x) - 1, the softmax ignores the constant, and a sigmoid is cheaper."""

    def source(self, vectors: Vectors) -> AdditiveSource:
        keys, values, padding = super().source(vectors)
        return AdditiveSource(2 * keys, values, padding)

    def weights(self, query: Tensor, source: AdditiveSource, rows: Packing) -> Tensor:
        if rows.dense:  # [images, sentences, n, attention width], by broadcasting
            energy = torch.add(source.keys[:, None], rows.pad(query)[:, :, None], alpha=2)
            padding = source.padding[:, None]
        else:
            energy = source.keys.index_select(0, rows.group).add_(query[:, None], alpha=2)
            padding = source.padding.index_select(0, rows.group)
        energy = energy.sigmoid_()
        if self.training and self.dropout.p:
            energy = self.dropout(energy - 0.5)
        scores = self.score(energy).squeeze(-1)
        return torch.add(padding, scores, alpha=2).softmax(-1).flatten(0, -2)
