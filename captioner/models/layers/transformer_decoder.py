"""A stack of self-attending layers, run on whole sentences or from a key/value cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing, Vectors
from captioner.data.sentences import Sentences
from captioner.models.interface import Decoder, Prediction, State, Step, StepOptions
from captioner.models.layers.attention import KeysValues, MultiHeadAttention
from captioner.models.layers.compiling import RowWiseBlock
from captioner.models.layers.dropout import Dropout
from captioner.models.layers.embedding import sinusoids
from captioner.models.layers.linear import Linear

Attend = Callable[[Tensor], Tensor]  # [rows, width] to [rows, width]


class FeedForward(nn.Sequential, RowWiseBlock):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        activation = nn.ReLU(inplace=True)
        super().__init__(Linear(width, inner), activation, Dropout(dropout), Linear(inner, width))


class DecoderLayer(nn.Module, ABC):
    """A layer says only how its two attentions combine; the decoder says what they see."""

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(width, heads, attention_dropout)
        self.image_attention = MultiHeadAttention(width, heads, attention_dropout)

    @abstractmethod
    def forward(self, words: Tensor, attend_to_words: Attend, attend_to_image: Attend) -> Tensor:
        """[rows, width] to [rows, width]."""


class TransformerDecoder(Decoder):
    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        layers: Sequence[DecoderLayer],
        output: nn.Module,
        dropout: float,
    ) -> None:
        """`embed` is a function, not a submodule, so that two decoders can share one table."""
        super().__init__()
        self._embed = embed
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(layers)
        self.output = output

    def prepare(self, memory: Vectors) -> list[KeysValues]:
        return [layer.image_attention.keys_values(memory) for layer in self._layers()]

    def forward(self, context: list[KeysValues], sentences: Sentences) -> Prediction:
        words = self._inputs(sentences.inputs, sentences.positions)
        for layer, image in zip(self._layers(), context, strict=True):
            words = _whole_sentences(layer, words, image, sentences)
        return Prediction(self.output(words))

    def start(self, context: list[KeysValues], rows: Packing) -> State:
        keys = context[0].keys
        empty = keys.new_empty(len(rows), keys.shape[1], 0, keys.shape[3])
        return {f"{name}{n}": empty for name in ("keys", "values") for n in range(len(context))}

    def step(
        self,
        context: list[KeysValues],
        state: State,
        tokens: Tensor,
        rows: Packing,
        options: StepOptions,
    ) -> Step:
        words = self._inputs(tokens, torch.full_like(tokens, state["keys0"].shape[2]))
        state, attention = dict(state), None
        for index, (layer, image) in enumerate(zip(self._layers(), context, strict=True)):
            words, query = _one_word(layer, index, words, image, state, rows)
        if options.attention:  # the last layer's
            attention = layer.image_attention.weights(query, image)
        return Step(self.output(words).float().log_softmax(-1), state, attention)

    def _layers(self) -> list[DecoderLayer]:
        return cast(list[DecoderLayer], list(self.layers))

    def _inputs(self, tokens: Tensor, positions: Tensor) -> Tensor:
        words = self._embed(tokens)
        width = words.shape[-1]
        return self.dropout(words * math.sqrt(width) + sinusoids(positions, width))


def _whole_sentences(
    layer: DecoderLayer, words: Tensor, image: KeysValues, sentences: Sentences
) -> Tensor:
    def attend_to_words(rows: Tensor) -> Tensor:
        own = Vectors(rows, sentences.tokens_by_sentence)
        return layer.self_attention(own, layer.self_attention.keys_values(own), causal=True)

    def attend_to_image(rows: Tensor) -> Tensor:
        # All the words of an image's sentences query its one copy of the keys together.
        return layer.image_attention(Vectors(rows, sentences.tokens_by_image), image)

    return layer(words, attend_to_words, attend_to_image)


def _one_word(
    layer: DecoderLayer, index: int, words: Tensor, image: KeysValues, cache: State, rows: Packing
) -> tuple[Tensor, Vectors]:
    """Extends the layer's cache; returns its output, and its query to the image."""
    queries = []

    def attend_to_words(newest: Tensor) -> Tensor:
        alone = Packing(torch.arange(len(rows), device=newest.device), len(rows), 1, dense=True)
        own = Vectors(newest, alone)
        new = layer.self_attention.keys_values(own)
        keys = cache[f"keys{index}"] = torch.cat([cache[f"keys{index}"], new.keys], 2)
        values = cache[f"values{index}"] = torch.cat([cache[f"values{index}"], new.values], 2)
        return layer.self_attention(own, KeysValues(keys, values, None))

    def attend_to_image(newest: Tensor) -> Tensor:
        queries.append(Vectors(newest, rows))
        return layer.image_attention(queries[0], image)

    return layer(words, attend_to_words, attend_to_image), queries[0]
