"""A Transformer on an accelerator: padded once, with a cache of one shape, both ways at once."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing, Vectors
from captioner.data.sentences import Sentences
from captioner.models.fast.attention import attention_bias, keys_values_of
from captioner.models.fast.launches import aligned, launch_bound
from captioner.models.fast.stacking import stacked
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
        return stacked([self, other]), [*map(_both, context, others)]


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
