"""A penalty for drifting from the model that a stage began with, for any objective."""

from collections.abc import Sequence
from dataclasses import replace

from captioner.data.features import Features
from captioner.models import CaptionModel
from captioner.training.objectives.loss import MicroBatch, Objective, predict


class Anchored:
    def __init__(self, objective: Objective, start: CaptionModel, weight: float) -> None:
        self._objective, self._start, self._weight = objective, start, weight
        self.dropout = objective.dropout

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        batch = self._objective.prepare(model, keys, features, epoch)
        logits = {name: found.logits for name, found in predict(self._start, batch).items()}
        return replace(batch, start_logits=logits, drift_penalty=self._weight)
