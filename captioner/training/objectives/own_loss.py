"""The objective of a stage that trains by a loss of the model's own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from captioner.data.features import Features
from captioner.data.graphs.scene_graphs import SceneGraph, SceneGraphs
from captioner.data.sentences import Sentences
from captioner.models import CaptionModel
from captioner.text.directions import TokenIds
from captioner.training.objectives.loss import MicroBatch


class TrainingGraphs(NamedTuple):
    by_key: Mapping[str, SceneGraph]
    ids: Mapping[str, int]  # of their labels


class OwnObjective:
    dropout = True

    def __init__(
        self,
        loss: str,
        captions: Mapping[str, list[TokenIds]],
        graphs: TrainingGraphs | None = None,
    ) -> None:
        self._loss, self._captions, self._graphs = loss, captions, graphs

    def sentence_count(self, key: str) -> int:
        return len(self._captions[key])

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        device, graphs = features[model.views[0]].rows.device, None
        sentences = Sentences.of(
            [self._captions[key] for key in keys], model.special, "forward", device
        )
        if self._graphs:
            graphs = SceneGraphs.of(
                [self._graphs.by_key[k] for k in keys], self._graphs.ids, device
            )
        return MicroBatch(features, {"forward": sentences}, own_loss=self._loss, graphs=graphs)
