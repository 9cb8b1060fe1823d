"""A Transformer's blocks, encoder and decoder (Vaswani et al. 2017)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from captioner.data.packing import Packing, Sentences, Vectors
from captioner.models.interface import Decoder, Prediction, State, Step, StepOptions
from captioner.models.layers import Dropout, Linear, RowWiseBlock
from captioner.models.layers.attention import KeysValues, MultiHeadAttention, Remember
from captioner.models.layers.embedding import sinusoids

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


class Pass(NamedTuple):
    """Of some tokens through one layer."""

    output: Tensor  # [tokens, width]
    attention: Callable[[], Tensor]  # [tokens, the image's vectors]


class DecoderLayer(nn.Module, ABC):
    """A layer says only how its two attentions combine; the decoder says what they see."""

    # A promise that two such layers differ only in the weights of `Linear`s and `nn.LayerNorm`s,
    # which `forward` only calls. An accelerator then searches both directions in one batch.
    stackable = False

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(width, heads, attention_dropout)
        self.image_attention = MultiHeadAttention(width, heads, attention_dropout)

    @abstractmethod
    def forward(self, rows: Tensor, attend_to_tokens: Attend, attend_to_image: Attend) -> Tensor:
        """[rows, width] to [rows, width]."""

    def one_pass(
        self, tokens: Vectors, image: KeysValues, by_image: Packing, remember: Remember | None
    ) -> Pass:
        queries = []

        def attend_to_tokens(rows: Tensor) -> Tensor:
            own = Vectors(rows, tokens.packing)
            return self.self_attention.among(own, causal=remember is None, remember=remember)

        def attend_to_image(rows: Tensor) -> Tensor:
            # All the tokens of an image's sentences query its one copy of the keys together.
            queries.append(Vectors(rows, by_image))
            return self.image_attention(queries[-1], image)

        output = self(tokens.rows, attend_to_tokens, attend_to_image)
        return Pass(output, lambda: self.image_attention.weights(queries[0], image))


class TransformerDecoder(Decoder):
    """Reads whole sentences, or steps from a cache. Its context is the images' keys and values."""

    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        layers: Sequence[DecoderLayer],
        output: nn.Module,
        dropout: float,
        *,
        scale: float | None = None,
        first_position: int = 0,
    ) -> None:
        """`embed` is a function, not a submodule, so that two decoders can share one table.

        Its vectors are multiplied by `scale`, by default the root of their width.
        """
        super().__init__()
        self._embed, self.width = embed, layers[0].self_attention.width
        self.scale, self.first_position = scale or math.sqrt(self.width), first_position
        self.dropout = Dropout(dropout)
        self.layers: Any = nn.ModuleList(layers)
        self.output = output
        self.most_passes = len(layers)

    def prepare(self, memory: Vectors) -> list[KeysValues]:
        return [layer.image_attention.keys_values(memory) for layer in self.layers]

    def forward(self, context: list[KeysValues], sentences: Sentences) -> Prediction:
        [hidden] = self.read(context, sentences, len(self.layers))
        return Prediction(self.output(hidden))

    def start(self, context: Any, rows: Packing) -> State:
        heads = self.layers[0].self_attention.heads
        empty = context[0].keys.new_empty(len(rows), heads, 0, self.width // heads)
        return {f"{name}{n}": empty for name in ("keys", "values") for n in range(self.most_passes)}

    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        [last], state = self.advance(context, state, tokens, rows, len(self.layers))
        log_probs = self.output(last.output).float().log_softmax(-1)
        return Step(log_probs, state, last.attention() if options.attention else None)

    def read(self, context: list[KeysValues], sentences: Sentences, passes: int) -> list[Tensor]:
        """The outputs of `run` for whole sentences, in which no token sees a later one."""
        inputs = self.inputs(sentences.inputs, self.waves(sentences.positions))
        layout = sentences.tokens_by_sentence, sentences.tokens_by_image
        return [done.output for done in self.run(inputs, context, *layout, [None] * passes)]

    def advance(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, passes: int
    ) -> tuple[list[Pass], State]:
        """`run` for one more token of each hypothesis, and the cache with that token added."""
        position, state = torch.full_like(tokens[:1], state["keys0"].shape[2]), dict(state)
        inputs = self.inputs(tokens, self.waves(position))
        caches = [partial(_append, state, n) for n in range(passes)]
        alone = Packing.full(len(rows), 1, tokens.device)
        return self.run(inputs, context, alone, rows, caches), state

    def waves(self, positions: Tensor) -> Tensor:
        shifted = positions + self.first_position if self.first_position else positions
        return sinusoids(shifted, self.width)

    def inputs(self, tokens: Tensor, waves: Tensor) -> Tensor:
        return self.dropout(self._embed(tokens) * self.scale + waves)

    def run(
        self,
        rows: Tensor,
        images: list[KeysValues],
        by_sentence: Packing,
        by_image: Packing,
        caches: Sequence[Remember | None],
    ) -> list[Pass]:
        """One pass for each of `caches`: through every layer, and then through the last again.

        It gives the last layer's.
        """
        last, passes = len(self.layers) - 1, []
        for number, remember in enumerate(caches):
            layer, image = self.layers[min(number, last)], images[min(number, last)]
            done = layer.one_pass(Vectors(rows, by_sentence), image, by_image, remember)
            rows = done.output
            if number >= last:
                passes.append(done)
        return passes


def _append(state: State, number: int, newest: Tensor) -> KeysValues:
    for name, new in zip((f"keys{number}", f"values{number}"), newest.unbind(), strict=True):
        state[name] = torch.cat([state[name], new], 2)
    return KeysValues(state[f"keys{number}"], state[f"values{number}"], None)
