"""LSTM-A3: an LSTM that reads an image's attributes, then the image, then the words.

Yao et al., "Boosting Image Captioning with Attributes", ICCV 2017. The attribute detector is that
of Fang et al., "From Captions to Visual Concepts and Back", CVPR 2015.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.packing import Packing, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Examples, OwnLoss, State, StepOptions, Views
from captioner.models.layers import Dropout, Linear
from captioner.models.layers.embedding import CommonWords, WordScores, rectified_embedding
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import Context, LstmDecoder, Recurrence

_USUAL_REGIONS = 36
_RAREST = 1e-6  # share of the images


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    views: Views = "grid"
    width: Count = 1024
    common_words: Count = 1000  # the attributes: this many of the commonest words
    forget_bias: float = 0.0  # at the start; with more, the image fades more slowly


class _Memory(NamedTuple):
    attributes: Tensor  # [images, common words]: probabilities
    image: Tensor  # [images, feature width]


class Model(CaptionModel):
    own_losses: ClassVar[dict[str, OwnLoss]] = {"attributes": OwnLoss(per="image")}
    has_attention = False

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        view = sizes.views[self.views[0]]
        self._instances = math.prod(view.shape) if view.shape else _USUAL_REGIONS
        self.words = CommonWords(sizes.vocabulary, settings.common_words)
        self.detector = Linear(view.width, settings.common_words)
        nn.init.normal_(self.detector.weight, std=0.001)
        nn.init.constant_(self.detector.bias, -6.58)
        self.decoders.append(_Decoder(settings, sizes, view.width))

    def encode(self, features: Features) -> _Memory:
        vectors = features[self.views[0]]
        return _Memory(-self._log_absence(vectors).expm1(), vectors.mean())

    def own_loss(self, name: str, examples: Examples) -> Tensor:
        """Binary cross-entropy. An image has a word if any of its captions does."""
        present = self.words(examples.sentences.targets, examples.sentences.tokens_by_image)
        log_absence = self._log_absence(examples.features[self.views[0]])
        log_presence = (-log_absence.expm1()).clamp_min(1e-30).log()
        return -torch.where(present, log_presence, log_absence).sum()

    @torch.no_grad()
    def set_word_counts(self, counts: Tensor, shares: Tensor) -> None:
        """Each attribute starts as probable as its word is."""
        super().set_word_counts(counts, shares)
        share = self.words.take(shares).clamp(_RAREST, 1 - _RAREST)
        self.detector.bias.copy_((-(-share).log1p() / self._instances).expm1().log())

    def _log_absence(self, vectors: Vectors) -> Tensor:
        """[images, common words]: log(1 - a), where a is a noisy-OR over the rows."""
        return -vectors.packing.pad(functional.softplus(self.detector(vectors.rows).float())).sum(1)


class _Decoder(LstmDecoder):
    def __init__(self, settings: Settings, sizes: Sizes, features: int) -> None:
        super().__init__(width := settings.width)
        self.from_attributes, self.from_image = (
            projection(inputs, width, 0, settings.feature_norm, relu=False)
            for inputs in (settings.common_words, features)
        )
        self.embedding = rectified_embedding(sizes, width, settings.dropout)
        self.input_gates = Linear(width, 4 * width)
        self.hidden_gates = Linear(width, 4 * width)
        self.hidden_gates.bias.data[width : 2 * width] += settings.forget_bias
        self.dropout = Dropout(settings.dropout)
        self.output = WordScores(width, sizes.vocabulary)

    def prepare(self, memory: _Memory) -> Context:
        """The first two steps, which predict nothing."""
        steps = self.from_attributes(memory.attributes), self.from_image(memory.image)
        hidden = cell = torch.zeros_like(steps[0])
        for read in steps:
            hidden, cell = self.update(self.input_gates(read), cell, self.hidden_gates(hidden))
        return Context(None, first=(hidden, cell))

    def inputs(self, context: Context, tokens: Tensor, images: Tensor) -> Tensor:
        return self.input_gates(self.embedding(tokens))

    def recur(
        self, context: Context, state: State, inputs: Tensor, rows: Packing, options: StepOptions
    ) -> Recurrence:
        hidden, cell = self.update(inputs, state["cell"], self.hidden_gates(state["hidden"]))
        return Recurrence({"hidden": hidden, "cell": cell}, hidden, None)

    def logits(self, output: Tensor) -> Tensor:
        return self.output(self.dropout(output))
