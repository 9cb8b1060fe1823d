"""A Transformer on an accelerator: padded once, with a cache of one shape, both ways at once."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Sentences, Vectors
from captioner.devices import aligned, launch_bound
from captioner.models.fast.attention import attention_bias, keys_values_of
from captioner.models.fast.linear import FastLinear, cat_each, working_dtype
from captioner.models.interface import Decoder, State
from captioner.models.layers.attention import KeysValues
from captioner.models.layers.lookahead import ForwardPredictingDecoder
from captioner.models.layers.transformer import Pass, TransformerDecoder, TransformerEncoder


class FastEncoder(TransformerEncoder):
    keys_values = staticmethod(keys_values_of)


class _Reserved(NamedTuple):
    """The context of a search whose cache is allocated once, and written by position."""

    images: list[KeysValues]
    waves: Tensor  # [steps, width]
    visible: Tensor  # [steps, 1, 1, at least steps]: each position's attention bias


class FastDecoder(TransformerDecoder):
    def prepare(self, memory: Vectors) -> list[KeysValues]:
        return keys_values_of([layer.image_attention for layer in self.layers], memory)

    def read(self, context: list[KeysValues], sentences: Sentences, passes: int) -> list[Tensor]:
        """Pad once, and not around every attention."""
        if not launch_bound(sentences.inputs.device):
            return super().read(context, sentences, passes)
        packed, (by_sentence, by_image) = sentences.tokens_by_sentence, _with_padding(sentences)
        inputs = packed.pad(self.inputs(sentences.inputs, self.waves(sentences.positions)))
        done = self.run(inputs.flatten(0, 1), context, by_sentence, by_image, [None] * passes)
        return [packed.pack(by_sentence.pad(output)) for output, _ in done]

    def reserve(self, context: list[KeysValues], steps: int) -> _Reserved:
        keys = context[0].keys
        positions = torch.arange(steps, device=keys.device)
        # Wider than `steps`, so that the rows taken from it stay aligned.
        visible = torch.arange(aligned(steps), device=keys.device) <= positions[:, None]
        bias = attention_bias(visible[:, None, None], keys.dtype)
        return _Reserved(context, self.waves(positions), bias)

    def start(self, context: Any, rows: Packing) -> State:
        if not isinstance(context, _Reserved):
            return super().start(context, rows)
        heads, steps = self.layers[0].self_attention.heads, len(context.visible)
        shape = len(rows), self.most_passes, 2, heads, steps, self.width // heads
        cache = context.images[0].keys.new_zeros(shape)
        return {"cache": cache, "position": torch.zeros_like(rows.index)}

    def advance(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, passes: int
    ) -> tuple[list[Pass], State]:
        if not isinstance(context, _Reserved):
            return super().advance(context, state, tokens, rows, passes)
        position = state["position"]
        inputs = self.inputs(tokens, context.waves.index_select(0, position[:1]))
        bias = context.visible.index_select(0, position)[..., : len(context.visible)]
        caches = [partial(_write, state["cache"][:, n], position[:1], bias) for n in range(passes)]
        alone = Packing.full(len(rows), 1, tokens.device)
        done = self.run(inputs, context.images, alone, rows, caches)
        return done, state | {"position": position + 1}

    def can_join(self, other: Decoder) -> bool:
        if not (type(self) is FastDecoder and type(other) is FastDecoder):
            return False
        alike = self._embed == other._embed and _structure(self) == _structure(other)
        return alike and all(layer.stackable for layer in self.layers)

    def join(self, other: Decoder, context: Any, others: Any) -> tuple[Decoder, list[KeysValues]]:
        return _stacked([self, other]), [*map(_both, context, others)]


class FastForwardPredicting(ForwardPredictingDecoder, FastDecoder):
    pass


def _with_padding(sentences: Sentences) -> tuple[Packing, Packing]:
    """The tokens by sentence and by image, were every sentence as long as the longest."""
    owners, steps = sentences.sentences_by_image, sentences.tokens_by_sentence.slots
    by_sentence = Packing.full(len(owners), steps, owners.index.device)
    index = by_sentence.index
    if not owners.dense:
        index = (owners.index[:, None] * steps + index[:steps]).flatten()
    return by_sentence, Packing(index, owners.groups, owners.slots * steps, owners.dense)


def _write(cache: Tensor, position: Tensor, bias: Tensor, newest: Tensor) -> KeysValues:
    """`cache` is [hypotheses, 2, heads, steps, width / heads]."""
    written = cache.index_copy_(3, position, newest.transpose(0, 1))
    return KeysValues(written[:, 0], written[:, 1], bias)


def _both(first: KeysValues, second: KeysValues) -> KeysValues:
    """Two decoders' keys and values of the same images, which therefore have the same mask."""
    mask = None if first.mask is None else first.mask.repeat(2, 1, 1, 1)
    keys, values = torch.cat([first.keys, second.keys]), torch.cat([first.values, second.values])
    return KeysValues(keys, values, mask)


def _structure(module: nn.Module) -> list[object]:
    return [*map(type, module.modules()), *(weight.shape for weight in module.parameters())]


@torch.no_grad()
def _stacked(modules: Sequence[nn.Module]) -> Any:
    """A module for inference that does to the n-th equal share of its rows what `modules[n]` does.

    It has a copy of the weights as they are now. They must all be in `Linear` or `nn.LayerNorm`.
    """
    places: dict[torch.dtype, list[tuple[nn.Module, str, list[Tensor]]]] = {}

    def merge(alike: Sequence[nn.Module]) -> nn.Module:
        first = alike[0]
        merged = _StackedNorm(first.eps) if type(first) is nn.LayerNorm else copy.copy(first)
        merged._parameters = dict.fromkeys(first._parameters)
        merged._modules = {
            name: merge([module.get_submodule(name) for module in alike])
            for name, _ in first.named_children()
        }
        for name, weight in [*first.named_parameters(recurse=False), *first._buffers.items()]:
            if weight is None or not isinstance(merged, FastLinear | _StackedNorm):
                raise TypeError(f"{type(first).__name__}.{name} cannot be stacked")
            dtype = working_dtype(weight) if isinstance(merged, FastLinear) else weight.dtype
            places.setdefault(dtype, []).append((merged, name, [getattr(m, name) for m in alike]))
            del merged._parameters[name]
        return merged

    result = merge(modules)
    for dtype, found in places.items():
        stacks = cat_each([group for _, _, group in found], dtype)
        for (module, name, _), stack in zip(found, stacks, strict=True):
            setattr(module, name, stack.unflatten(0, (len(modules), -1)))
    return result


class _StackedNorm(nn.Module):
    weight: Tensor  # [modules, width]
    bias: Tensor

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, rows: Tensor) -> Tensor:
        normed = functional.layer_norm(rows, rows.shape[-1:], eps=self.eps)
        shares = normed.unflatten(0, (len(self.weight), -1))
        return torch.addcmul(self.bias[:, None], shares, self.weight[:, None]).flatten(0, 1)
