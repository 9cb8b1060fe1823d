"""Learning from the reference captions: by cross-entropy, or by a loss of the model's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from captioner.data.features import Features
from captioner.data.graphs.scene_graphs import SceneGraphs
from captioner.data.packing import Sentences
from captioner.decoding.ensemble import Ensemble, SearchState, encode
from captioner.decoding.search import draw
from captioner.models import CaptionModel
from captioner.models.fast.linear import repeated_calls
from captioner.models.interface import StepOptions
from captioner.names.best import BestNames
from captioner.recipes.settings import TeacherForcingSettings
from captioner.text.vocabulary import TokenIds
from captioner.training.objectives.loss import MicroBatch

GraphsOf = Callable[[Sequence[str], torch.device], SceneGraphs]  # of the images with those keys
Named = Callable[[str, BestNames], list[TokenIds]]  # a key's captions, with its names found in them


class CrossEntropy:
    dropout = True

    def __init__(
        self,
        settings: TeacherForcingSettings,
        captions: Mapping[str, list[TokenIds]],
        graphs: GraphsOf | None = None,
        named: Named | None = None,
    ) -> None:
        self._settings, self._captions = settings, captions
        self._graphs, self._named = graphs, named

    def sampling_probability(self, epoch: int) -> float:
        settings = self._settings
        rises = epoch // settings.sampling_epochs
        return min(rises * settings.sampling_increase, settings.sampling_limit)

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        if self._named:
            captions = [*map(self._named, keys, model.namer.best(features))]
        else:
            captions = [self._captions[key] for key in keys]
        device = features[model.views[0]].rows.device
        sentences = {
            name: Sentences.of(captions, model.special, name, device) for name in model.directions
        }
        if probability := self.sampling_probability(epoch):
            for name, ensemble in encode([model.eval()], features).items():
                sentences[name] = with_sampled_inputs(ensemble, sentences[name], probability)
        return MicroBatch(
            features,
            sentences,
            label_smoothing=self._settings.label_smoothing,
            own_loss=self._settings.own_loss,
            graphs=self._graphs(keys, device) if self._graphs else None,
        )


@repeated_calls()
def with_sampled_inputs(ensemble: Ensemble, sentences: Sentences, probability: float) -> Sentences:
    """Scheduled sampling (Bengio et al. 2015): some inputs become the model's own draws.

    No gradient flows through a draw, so drawing in a pass of its own is exact for any model.
    """
    by_sentence, by_image = sentences.tokens_by_sentence, sentences.sentences_by_image
    inputs = by_image.pad(by_sentence.pad(sentences.inputs))  # [images, sentences, steps]
    present = by_image.pad(by_sentence.mask)
    inputs = inputs.clone()
    search = SearchState(ensemble, by_image.slots, StepOptions(), by_sentence.slots)
    for step in range(1, by_sentence.slots):
        log_probs = search.advance(inputs[..., step - 1], present[..., step])
        drawn = search.rows.pad(draw(log_probs.exp()))
        own = torch.rand(drawn.shape, device=drawn.device) < probability
        inputs[..., step] = torch.where(own, drawn, inputs[..., step])
    return replace(sentences, inputs=by_sentence.pack(by_image.pack(inputs)))
