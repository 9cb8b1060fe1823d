"""The objective of a stage that trains by a loss of the model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from captioner.data.features import Features
from captioner.data.graphs.scene_graphs import SceneGraph, SceneGraphs
from captioner.models import CaptionModel
from captioner.recipes.settings import PretrainingSettings
from captioner.text.directions import TokenIds
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import MicroBatch


class TrainingGraphs(NamedTuple):
    by_key: Mapping[str, SceneGraph]
    ids: Mapping[str, int]  # of their labels


class OwnObjective(CrossEntropy):
    """The same sentences, and any graphs of them, go to `CaptionModel.own_loss`."""

    def __init__(
        self,
        settings: PretrainingSettings,
        captions: Mapping[str, list[TokenIds]],
        graphs: TrainingGraphs | None = None,
    ) -> None:
        super().__init__(settings, captions)
        self._loss, self._graphs = settings.loss, graphs

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        batch, graphs = super().prepare(model, keys, features, epoch), None
        if self._graphs:
            (by_key, ids), device = self._graphs, features[model.views[0]].rows.device
            graphs = SceneGraphs.of([by_key[key] for key in keys], ids, device)
        return replace(batch, own_loss=self._loss, graphs=graphs)
