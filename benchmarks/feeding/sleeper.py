"""A model of two directions whose forward pass only keeps the sleeping device busy."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchmarks.feeding.clock import DEVICE
from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences
from captioner.models import CaptionModel, Decoder, ModelSettings, Sizes
from captioner.models.interface import Prediction, State, Step, StepOptions


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    most_views: ClassVar[int] = 2


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.decoders.extend(_Unigrams(sizes.vocabulary) for _ in range(2))

    def encode(self, features: Features) -> None:
        return None


class _Unigrams(Decoder):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(vocabulary))

    def prepare(self, memory: None) -> None:
        return None

    def forward(self, context: None, sentences: Sentences) -> Prediction:
        DEVICE.queue(DEVICE.forward_seconds / 2)
        return Prediction(self.logits.expand(len(sentences.targets), -1))

    def start(self, context: None, rows: Packing) -> State:
        return {}

    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        return Step(self.logits.log_softmax(0).repeat(len(tokens), 1), state, None)
