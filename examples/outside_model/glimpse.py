"""Glimpse: a GRU that starts from a summary of every view, and then attends to the first.

It shows what a model from outside can use: any named views, their pooled vectors and their boxes.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from captioner import CaptionerError
from captioner.data.features import Features, View
from captioner.data.packing import Packing, Vectors
from captioner.models.interface import CaptionModel, Count, ModelSettings, Sizes, State, StepOptions
from captioner.models.layers.attention import AdditiveAttention, AdditiveSource
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import Recurrence, RecurrentDecoder


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    most_views: ClassVar[int] = 8

    attention_width: Count = 256


class Memory(NamedTuple):
    vectors: Vectors  # of the first view
    summary: Tensor  # [images, width]


class Context(NamedTuple):
    source: AdditiveSource
    summary: Tensor  # [images, width]


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        views = [sizes.views[name] for name in self.views]
        rest = settings.width, settings.dropout, settings.feature_norm
        self.projection = projection(views[0].width, *rest)
        self.geometry = nn.Linear(4, settings.width) if views[0].kind == "regions" else None
        self.summaries = nn.ModuleList(projection(v.pooled or v.width, *rest) for v in views)
        self.decoders.append(Gru(settings, sizes))

    def encode(self, features: Features) -> Memory:
        views = [features[name] for name in self.views]
        rows = self.projection(views[0].rows)
        if self.geometry:
            rows = rows + self.geometry(relative_boxes(views[0]))
        summaries = [
            summarise(view.mean() if view.pooled is None else view.pooled)
            for summarise, view in zip(self.summaries, views, strict=True)
        ]
        return Memory(views[0].with_rows(rows), torch.stack(summaries).mean(0))


def relative_boxes(regions: View) -> Tensor:
    """[regions, 4]: the corners, as shares of the image's width and height."""
    if regions.boxes is None or regions.image_sizes is None:
        raise CaptionerError("glimpse needs boxes and image sizes, which these regions lack")
    return regions.boxes / regions.image_sizes[regions.packing.group].repeat(1, 2)


class Gru(RecurrentDecoder):
    """`RecurrentDecoder` makes teacher forcing and searching out of these five methods."""

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        width = settings.width
        self.embedding = WordEmbedding(sizes, width)  # takes GloVe's vectors, with --glove
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.cell = nn.GRUCell(2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)
        self.output = WordScores(width, sizes.vocabulary)  # takes the prior, with xe.word_prior

    def prepare(self, memory: Memory) -> Context:
        return Context(self.attention.source(memory.vectors), memory.summary)

    def start(self, context: Context, rows: Packing) -> State:
        return {"hidden": context.summary[rows.group].tanh()}

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.embedding(tokens) + context.summary[images]

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        attended, weights = self.attention(state["hidden"], context.source, rows)
        hidden = self.cell(torch.cat([inputs, attended], 1), state["hidden"])
        return Recurrence({"hidden": hidden}, hidden, weights)

    def logits(self, output: Tensor) -> Tensor:
        return self.output(self.dropout(output))
