"""Predict Forward (Qin et al. 2019): a second head, p3, predicts the token after next."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from captioner.data.packing import Packing, Sentences
from captioner.models.interface import Prediction, Sizes, State, Step, StepOptions
from captioner.models.layers.embedding import WordScores
from captioner.models.layers.likelihood import token_losses
from captioner.models.layers.transformer import TransformerDecoder

SecondHead = Literal["layer", "plain"]  # p3 comes after a second pass of the last layer, or from z


def count_later(sentences: Sentences) -> int:
    """Each token but a sentence's first is also predicted from two positions before it."""
    return sum(sentences.lengths) - len(sentences.lengths)


def loss_ahead(head: Callable[[Tensor], Tensor], outputs: Tensor, sentences: Sentences) -> Tensor:
    """(13). `head` gives the logits of p3 from rows of `outputs`, which has one for each token."""
    later = torch.nonzero_static(sentences.positions, size=count_later(sentences))[:, 0]
    logits = head(outputs.index_select(0, later - 1))
    return token_losses(logits, sentences.targets.index_select(0, later)).sum()


def mixed(logits: Tensor, earlier: Tensor, begun: Tensor, options: StepOptions) -> Tensor:
    """(15): log(p2 + λ p3), where `earlier` has the logits of the previous step's p3.

    A hypothesis that has not `begun` has only p2.
    """
    weight = options.lookahead * begun[:, None]
    probs = logits.float().softmax(-1) + weight * earlier.float().softmax(-1)
    if options.normalise_lookahead:
        probs = probs / (1 + weight)
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


class ForwardPredictingDecoder(TransformerDecoder):
    """The last layer runs again on its own output z, which never sees the token that z predicts.

    docs/explanation/models.md has the design.
    """

    predicts_ahead = True

    def __init__(
        self,
        sizes: Sizes,
        second_head: SecondHead,
        *parts: Any,
        norm: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> None:
        """`parts` are those of a `TransformerDecoder`. Its `output` starts with `norm`."""
        super().__init__(*parts)
        self.ahead = WordScores(self.width, sizes.vocabulary)
        self.norm, self.start_token = norm, sizes.special.start
        self.most_passes += second_head == "layer"

    def forward(self, context: Any, sentences: Sentences) -> Prediction:
        outputs = self.read(context, sentences, self.most_passes)
        loss = loss_ahead(self.logits_ahead, outputs[-1], sentences)
        return Prediction(self.output(outputs[0]), loss)

    def auxiliary_terms(self, sentences: Sentences) -> int:
        return count_later(sentences)

    def start(self, context: Any, rows: Packing) -> State:
        nothing = self.ahead.weight.new_zeros(len(rows), self.width)
        return super().start(context, rows) | {"ahead": nothing}

    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        if not options.lookahead:
            return super().step(context, state, tokens, rows, options)
        passes, new = self.advance(context, state, tokens, rows, self.most_passes)
        p2, p3 = self.output(passes[0].output), self.logits_ahead(state["ahead"])
        log_probs = mixed(p2, p3, tokens != self.start_token, options)
        attention = passes[0].attention() if options.attention else None
        return Step(log_probs, new | {"ahead": passes[-1].output}, attention)

    def logits_ahead(self, rows: Tensor) -> Tensor:
        return self.ahead(self.norm(rows))
