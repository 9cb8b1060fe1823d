"""RFNet: several networks' grids are reviewed side by side, fused, and decoded.

Jiang et al., "Recurrent Fusion Network for Image Captioning", ECCV 2018.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Prediction, Rate, State, StepOptions, Views, Weight
from captioner.models.layers import Linear
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.embedding import CommonWords
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import AttentiveLstm, Context, LstmUpdate, Recurrence
from extract.base.settings import require


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    most_views: ClassVar[int] = 8

    views: Views = ("resnet", "dinov2", "siglip")
    dropout: Rate = 0.3
    attention_width: Count = 512  # of additive attention's hidden layer
    review_steps: Count = 8  # in each of the two stages of fusion
    common_words: Count = 1000  # those that the margin loss ranks
    margin_weight: Weight = 1.0  # λ, of that loss
    project: bool = False  # the features to the width, before anything else
    thought_norm: bool = False  # normalise the first states and the thought vectors
    forget_bias: float = 0.0  # at the start; with more, the first state outlasts the reviews
    uniform_start: Rate = 0.1  # the matrices start within this of 0; 0 keeps torch's choice

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.view_names) > 1, "views must name at least two, for there to be a fusion")


class _Reviewed(NamedTuple):
    hidden: Tensor  # [images, width]
    cell: Tensor
    weights: Tensor  # [images, rows]: the attention over the first source; unread at the start


class _Memory(NamedTuple):
    thoughts: list[Vectors]  # each view's B, and then C: one vector for each review step
    hidden: Tensor  # [images, width]
    cell: Tensor
    origins: Tensor  # [images, steps, rows of the first view]: what each of C drew on


class Model(CaptionModel):
    attention_note = (
        "it attends to fused thought vectors, not to the picture; the figure follows them back "
        "through both review stages to the first view"
    )

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width, count = settings.width, len(self.views)
        self._norm: nn.Module = nn.Identity()
        if settings.thought_norm:
            self._norm = nn.LayerNorm(width, elementwise_affine=False)
        widths = [sizes.features[view] for view in self.views]
        self.projections = nn.ModuleList(
            projection(n, width, settings.dropout, settings.feature_norm, relu=False)
            if settings.project
            else nn.Identity()
            for n in widths
        )
        widths = [width] * count if settings.project else widths
        self.starts = nn.ModuleList(Linear(n, width) for n in widths)
        # No weights are shared between steps or views.
        self.first_stage = nn.ModuleList(
            nn.ModuleList(_Review(settings, count * width, [n]) for n in widths)
            for _ in range(settings.review_steps)
        )
        self.second_stage = nn.ModuleList(
            _Review(settings, width, [width] * count) for _ in range(settings.review_steps)
        )
        self.decoders.append(_Decoder(settings, sizes))
        for weights in self.parameters():
            if settings.uniform_start and weights.ndim > 1:
                nn.init.uniform_(weights, -settings.uniform_start, settings.uniform_start)

    def encode(self, features: Features) -> _Memory:
        grids = [
            features[view].with_rows(project(features[view].rows))
            for view, project in zip(self.views, self.projections, strict=True)
        ]
        firsts = [
            self._norm(start(grid.mean())) for start, grid in zip(self.starts, grids, strict=True)
        ]
        states, history = [_Reviewed(first, first, first) for first in firsts], []
        for reviews in self.first_stage:
            everyone = torch.cat([state.hidden for state in states], -1)
            states = [
                review(everyone, state, [grid])
                for review, state, grid in zip(reviews.children(), states, grids, strict=True)
            ]
            history.append(states)
        by_view = list(zip(*history, strict=True))
        thoughts = [*map(self._thoughts, by_view)]

        hidden, cell = (torch.stack([state[n] for state in states]).mean(0) for n in range(2))
        state, fused = _Reviewed(hidden, cell, hidden), []
        for review in self.second_stage:
            fused.append(state := review(state.hidden, state, thoughts))
        second, first = (
            torch.stack([s.weights for s in steps], 1) for steps in (fused, by_view[0])
        )
        return _Memory([*thoughts, self._thoughts(fused)], state.hidden, state.cell, second @ first)

    def _thoughts(self, steps: Sequence[_Reviewed]) -> Vectors:
        rows = self._norm(torch.stack([step.hidden for step in steps], 1))
        return Vectors(rows.flatten(0, 1), Packing.full(len(rows), len(steps), rows.device))


class _Review(nn.Module):
    """One step of an LSTM that reads no word, but attends to each of some sources."""

    def __init__(self, settings: Settings, inputs: int, sources: Sequence[int]) -> None:
        super().__init__()
        width = settings.width
        self.from_states = Linear(inputs, 4 * width)
        self.from_states.bias.data[width : 2 * width] += settings.forget_bias
        self.attentions = nn.ModuleList(
            AdditiveAttention(width, settings.attention_width, n) for n in sources
        )
        self.from_sources = nn.ModuleList(Linear(n, 4 * width) for n in sources)
        self.update = LstmUpdate()

    def forward(self, states: Tensor, own: _Reviewed, sources: Sequence[Vectors]) -> _Reviewed:
        gates, weights = self.from_states(states), []
        rows = Packing.full(len(states), 1, states.device)
        for attention, read, source in zip(
            self.attentions, self.from_sources, sources, strict=True
        ):
            assert isinstance(attention, AdditiveAttention)
            attended, looked = attention(own.hidden, attention.source(source), rows)
            gates = gates + read(attended)
            weights.append(looked)
        hidden, cell = self.update(gates, own.cell)
        return _Reviewed(hidden, cell, weights[0])


class _Decoder(AttentiveLstm):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        width = settings.width
        super().__init__(sizes, width, settings.attention_width, width, settings.dropout)
        self._margin_weight = settings.margin_weight
        self.words = CommonWords(sizes.vocabulary, settings.common_words)
        self.heads = nn.ModuleList(
            Linear(width, settings.common_words) for _ in range(len(settings.view_names) + 1)
        )

    def prepare(self, memory: _Memory) -> Context:
        more = memory.origins, *(thoughts.padded() for thoughts in memory.thoughts)
        source = self.attention.source(memory.thoughts[-1])
        return Context(source, first=(memory.hidden, memory.cell), more=more)

    def forward(self, context: Context, sentences: Sentences) -> Prediction:
        """With the margin loss: every set of thoughts must rank a caption's words above others."""
        logits, _ = super().forward(context, sentences)
        present = self.words(sentences.targets, sentences.tokens_by_sentence)  # [sentences, words]
        most = min(sentences.tokens_by_sentence.slots, self.words.count)
        is_own, own = present.float().topk(most)  # [sentences, most]: a caption's words come first
        others = (~present)[:, :, None] / self.words.count
        images, losses = sentences.sentences_by_image.group, []
        for head, thoughts in zip(self.heads, context.more[1:], strict=True):
            scores = head(thoughts.flatten(0, 1)).unflatten(0, thoughts.shape[:2]).amax(1)
            scores = scores.float().index_select(0, images)  # [sentences, words]
            hinges = (scores[:, None] + (1 - scores.gather(1, own))[:, :, None]).relu_()
            losses.append(((hinges @ others)[:, :, 0] * is_own).sum())
        return Prediction(logits, self._margin_weight * torch.stack(losses).mean())

    def auxiliary_terms(self, sentences: Sentences) -> int:
        """Tokens, since the paper adds it to a caption's summed cross-entropy."""
        return len(sentences.targets)

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        new, hidden, weights = super().recur(context, state, inputs, rows, options)
        assert weights is not None
        looked = rows.pack(rows.pad(weights) @ context.more[0]) if options.attention else None
        return Recurrence(new, hidden, looked)
