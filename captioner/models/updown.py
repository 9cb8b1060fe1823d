"""Up-Down, with Look Back and Predict Forward as two switches.

Anderson et al., "Bottom-Up and Top-Down Attention", CVPR 2018; Qin et al., "Look Back and Predict
Forward in Image Captioning", CVPR 2019, whose equation numbers and names (h1, h2, h3) these are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from captioner.data.features import Features
from captioner.data.packing import Packing, Vectors
from captioner.data.sentences import Sentences
from captioner.models.interface import (
    CaptionModel,
    Count,
    ModelSettings,
    Prediction,
    Sizes,
    State,
    Step,
    StepOptions,
)
from captioner.models.layers import lookahead
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.dropout import Dropout
from captioner.models.layers.embedding import WordEmbedding, WordScores, rectified
from captioner.models.layers.features import projection
from captioner.models.layers.linear import Linear
from captioner.models.layers.lstm import LstmCell
from captioner.models.layers.lstm_decoder import Context, LstmDecoder
from captioner.models.layers.recurrent_decoder import Recurrence


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    width: Count = 1000
    attention_width: Count = 512  # of additive attention's hidden layer
    look_back: bool = False  # the last attended vector joins the query
    predict_forward: bool = False  # also predict the word after next


class _Memory(NamedTuple):
    vectors: Vectors
    mean: Tensor  # [images, width]


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        shape = sizes.features[self.views[0]], settings.width
        self.projection = projection(*shape, settings.dropout, settings.feature_norm)
        self.mean_projection = projection(*shape, settings.dropout, settings.feature_norm)
        self.decoders.append(_Decoder(settings, sizes))

    def encode(self, features: Features) -> _Memory:
        vectors = features[self.views[0]]
        mean = self.mean_projection(vectors.mean())
        return _Memory(vectors.with_rows(self.projection(vectors.rows)), mean)


class _Decoder(LstmDecoder):
    """Its `lstm` is the attention LSTM, of the word, the image's mean and h2."""

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        width = settings.width
        embedding = rectified(WordEmbedding(sizes, width), settings.dropout)
        super().__init__(embedding, width, reads_mean=True)
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.language_lstm = LstmCell(2 * width, width)
        self.dropout = Dropout(settings.dropout)
        self.logit1 = WordScores(width, sizes.vocabulary)
        self.logit2 = WordScores(width, sizes.vocabulary) if settings.predict_forward else None
        self.predicts_ahead = settings.predict_forward
        self.look_back = None
        if settings.look_back:
            self.look_back = Linear(width, settings.attention_width, bias=False)

    def prepare(self, memory: _Memory) -> Context:
        return self.context(self.attention.source(memory.vectors), memory.mean)

    def start(self, context: Context, rows: Packing) -> State:
        zeros = context.mean.new_zeros(len(rows), self.width)
        return dict.fromkeys(["h1", "c1", "h2", "c2", "att1", "att2"], zeros)

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        """The output is [h2], or [h2; c2; att2] when predicting forward."""
        h1, c1 = self.lstm(inputs, state["h2"], (state["h1"], state["c1"]))
        att1, weights = self._attend(h1, state["att1"], context, rows)  # (6)
        h2, c2 = self.language_lstm(torch.cat([h1, att1], -1), (state["h2"], state["c2"]))  # (7)
        new = {"h1": h1, "c1": c1, "h2": h2, "c2": c2, "att1": att1, "att2": state["att2"]}
        if not (self.logit2 and options.lookahead):
            return Recurrence(new, h2, weights)
        new["att2"], _ = self._attend(h2, state["att2"], context, rows)  # (9)
        return Recurrence(new, torch.cat([h2, c2, new["att2"]], -1), weights)

    def logits(self, output: Tensor) -> Tensor:
        return self.logit1(self.dropout(output[:, : self.width]))  # (8)

    def forward(self, context: Context, sentences: Sentences) -> Prediction:
        if not self.logit2:
            return super().forward(context, sentences)
        outputs = self.unroll(context, sentences, StepOptions(lookahead=1.0))
        before = lookahead.rows_before(sentences)
        ahead = self._logits_ahead(*outputs.index_select(0, before).chunk(3, -1))
        return Prediction(self.logits(outputs), lookahead.loss_ahead(ahead, sentences, before))

    def auxiliary_terms(self, sentences: Sentences) -> int:
        return lookahead.count_later(sentences) if self.logit2 else 0

    def step(
        self, context: Context, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        if not (self.logit2 and options.lookahead):
            return super().step(context, state, tokens, rows, options)
        inputs = self.inputs(context, tokens, rows.group)
        new, output, weights = self.recur(context, state, inputs, rows, options)
        p2 = self.logits(output)
        p3 = self._logits_ahead(state["h2"], state["c2"], state["att2"])
        return Step(lookahead.mixed(p2, p3, tokens, options), new, weights)

    def _attend(
        self, hidden: Tensor, previous: Tensor, context: Context, rows: Packing
    ) -> tuple[Tensor, Tensor]:
        looked_back = self.look_back(previous.detach()) if self.look_back else None  # (2), (3)
        return self.attention(hidden, context.source, rows, looked_back)

    def _logits_ahead(self, h2: Tensor, c2: Tensor, att2: Tensor) -> Tensor:
        """h3 is not carried on, so this too runs for all positions at once."""
        assert self.logit2 is not None
        h3, _ = self.language_lstm(torch.cat([h2, att2], -1), (h2, c2))  # (10)
        return self.logit2(self.dropout(h3))  # (11)
