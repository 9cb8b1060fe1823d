"""ARNet: an attentive LSTM, regularised by a second one that reconstructs its previous state.

Chen et al., "Regularizing RNNs for Caption Generation by Reconstructing the Past with the
Present", CVPR 2018.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Prediction, Rate, State, StepOptions, Views, Weight
from captioner.models.layers import Dropout, Linear
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import AttentiveLstm, Context, LstmCell, Recurrence


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    views: Views = "grid"
    dropout: Rate = 0.1
    attention_width: Count = 512  # of additive attention's hidden layer
    reconstruction_weight: Weight = 0.005  # λ, of the loss for recovering the last state
    project: bool = False  # the features to the width, before anything else


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width, features = settings.width, sizes.features[self.views[0]]
        self.projection: nn.Module = nn.Identity()
        if settings.project:
            self.projection = projection(features, width, settings.dropout, settings.feature_norm)
        self.decoders.append(_Decoder(settings, sizes, width if settings.project else features))

    def encode(self, features: Features) -> Vectors:
        vectors = features[self.views[0]]
        return vectors.with_rows(self.projection(vectors.rows))


class _Reconstructor(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.lstm, self.dropout = LstmCell(width, width), Dropout(dropout)
        self.output = Linear(width, width)

    def forward(self, present: Tensor, state: State) -> tuple[Tensor, State]:
        """The squared error [rows, 1] of its guess at the past. A first word has no past."""
        hidden, cell = self.lstm(present, (state["own_hidden"], state["own_cell"]))
        hidden, begun = self.dropout(hidden), state["begun"]
        guess = functional.leaky_relu(self.output(hidden))
        error = (guess - state["hidden"]).float().square().sum(1, keepdim=True)
        return error * begun, {
            "own_hidden": torch.where(begun, hidden, state["own_hidden"]),
            "own_cell": torch.where(begun, cell, state["own_cell"]),
            "begun": torch.ones_like(begun),
        }


class _Decoder(AttentiveLstm):
    """With `more`, a context runs the reconstructor too, which a search never does."""

    def __init__(self, settings: Settings, sizes: Sizes, features: int) -> None:
        width = settings.width
        super().__init__(sizes, width, settings.attention_width, features, settings.dropout)
        self._weight = settings.reconstruction_weight
        self.first_state = Linear(features, width)
        self.reconstructor = _Reconstructor(width, settings.dropout)

    def prepare(self, memory: Vectors) -> Context:
        first = self.first_state(memory.mean())
        return Context(self.attention.source(memory), first=(first, first))

    def forward(self, context: Context, sentences: Sentences) -> Prediction:
        """A stage that freezes the reconstructor leaves its loss out."""
        if not (torch.is_grad_enabled() and self.reconstructor.output.weight.requires_grad):
            return super().forward(context, sentences)
        outputs = self.unroll(context._replace(more=True), sentences, StepOptions())
        return Prediction(self.logits(outputs[:, :-1]), self._weight * outputs[:, -1].sum())

    def auxiliary_terms(self, sentences: Sentences) -> int:
        """Tokens, since the paper adds it to a caption's summed cross-entropy."""
        return len(sentences.targets)

    def start(self, context: Context, rows: Packing) -> State:
        state = super().start(context, rows)
        if context.more:
            begun = torch.zeros_like(rows.index, dtype=torch.bool)[:, None]
            state |= {"own_hidden": state["hidden"], "own_cell": state["cell"], "begun": begun}
        return state

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        new, hidden, weights = super().recur(context, state, inputs, rows, options)
        if not context.more:
            return Recurrence(new, hidden, weights)
        error, own = self.reconstructor(hidden, state)
        return Recurrence(new | own, torch.cat([hidden, error], 1), weights)
