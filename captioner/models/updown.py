"""Up-Down, with Look Back and Predict Forward as two switches.

Anderson et al., "Bottom-Up and Top-Down Attention", CVPR 2018; Qin et al., "Look Back and Predict
Forward in Image Captioning", CVPR 2019, whose equation numbers and names (h1, h2, h3) these are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Prediction, State, Step, StepOptions
from captioner.models.layers import Dropout, Linear
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.embedding import WordScores, rectified_embedding
from captioner.models.layers.features import projection
from captioner.models.layers.lookahead import count_later, loss_ahead, mixed
from captioner.models.layers.recurrent_decoder import (
    Context,
    LstmCell,
    LstmDecoder,
    Recurrence,
    TopDownMemory,
)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    width: Count = 1000
    attention_width: Count = 512  # of additive attention's hidden layer
    look_back: bool = False  # the last attended vector joins the query
    predict_forward: bool = False  # also predict the word after next


class UpDownDecoder(LstmDecoder):
    """An attention LSTM (h1) of the token, the image's mean and h2, and a language LSTM (h2)."""

    states = ("h1", "c1", "h2", "c2", "att1", "att2")

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(width := settings.width)
        self.embedding = rectified_embedding(sizes, width, settings.dropout)
        self.word_gates = Linear(width, 4 * width, bias=False)
        self.mean_gates = Linear(width, 4 * width)
        self.recurrent_gates = Linear(2 * width, 4 * width)
        nn.init.uniform_(self.recurrent_gates.weight, -(width**-0.5), width**-0.5)  # as LSTMCell
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.language_lstm = LstmCell(2 * width, width)
        self.dropout = Dropout(settings.dropout)
        self.logit1 = WordScores(width, sizes.vocabulary)
        self.predicts_ahead, self.start_token = settings.predict_forward, sizes.special.start
        if settings.predict_forward:
            self.logit2 = WordScores(width, sizes.vocabulary)
        self.look_back = None
        if settings.look_back:
            self.look_back = Linear(width, settings.attention_width, bias=False)

    def prepare(self, memory: TopDownMemory) -> Context:
        return Context(self.attention.source(memory.vectors), self.mean_gates(memory.summary))

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.word_gates(self.embedding(tokens)) + context.summary.index_select(0, images)

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        """The output is [h2], or [h2; c2; att2] when predicting forward."""
        gates = self.recurrent_gates(torch.cat([state["h2"], state["h1"]], -1))
        h1, c1 = self.update(inputs, state["c1"], gates)
        att1, weights = self.attend(h1, state["att1"], context, rows)  # (6)
        h2, c2 = self.language_lstm(torch.cat([h1, att1], -1), (state["h2"], state["c2"]))  # (7)
        new = state | {"h1": h1, "c1": c1, "h2": h2, "c2": c2, "att1": att1}
        if not (self.predicts_ahead and options.lookahead):
            return Recurrence(new, h2, weights)
        new["att2"], _ = self.attend(h2, state["att2"], context, rows)  # (9)
        return Recurrence(new, torch.cat([h2, c2, new["att2"]], -1), weights)

    def attend(
        self, hidden: Tensor, previous: Tensor, context: Context, rows: Packing
    ) -> tuple[Tensor, Tensor]:
        """The attended vector [rows, width] and its weights. `previous` is the last step's."""
        looked_back = self.look_back(previous.detach()) if self.look_back else None  # (2), (3)
        return self.attention(hidden, context.source, rows, looked_back)

    def logits(self, output: Tensor) -> Tensor:
        return self.logit1(self.dropout(output[:, : self.width]))  # (8)

    # The rest is Predict Forward.

    def logits_ahead(self, h2: Tensor, c2: Tensor, att2: Tensor) -> Tensor:
        """h3 is not carried on, so this too runs for all positions at once."""
        h3, _ = self.language_lstm(torch.cat([h2, att2], -1), (h2, c2))  # (10)
        return self.logit2(self.dropout(h3))  # (11)

    def forward(self, context: Context, sentences: Sentences) -> Prediction:
        if not self.predicts_ahead:
            return super().forward(context, sentences)
        outputs = self.unroll(context, sentences, StepOptions(lookahead=1.0))
        loss = loss_ahead(lambda rows: self.logits_ahead(*rows.chunk(3, -1)), outputs, sentences)
        return Prediction(self.logits(outputs), loss)

    def auxiliary_terms(self, sentences: Sentences) -> int:
        return count_later(sentences) if self.predicts_ahead else 0

    def step(
        self, context: Context, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        if not (self.predicts_ahead and options.lookahead):
            return super().step(context, state, tokens, rows, options)
        inputs = self.inputs(context, tokens, rows.group)
        new, output, weights = self.recur(context, state, inputs, rows, options)
        p2, p3 = self.logits(output), self.logits_ahead(state["h2"], state["c2"], state["att2"])
        return Step(mixed(p2, p3, tokens != self.start_token, options), new, weights)


class Model(CaptionModel):
    decoder_type = UpDownDecoder  # A subclass may name its own.

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        shape = sizes.features[self.views[0]], settings.width
        self.projection = projection(*shape, settings.dropout, settings.feature_norm)
        self.mean_projection = projection(*shape, settings.dropout, settings.feature_norm)
        self.decoders.append(self.decoder_type(settings, sizes))

    def encode(self, features: Features) -> TopDownMemory:
        vectors = features[self.views[0]]
        mean = self.mean_projection(vectors.mean())
        return TopDownMemory(vectors.with_rows(self.projection(vectors.rows)), mean)
