"""Features to ranked sentences."""

from collections.abc import Sequence

import torch

from captioner.data.features import Features
from captioner.decoding.cuda_graphs import replay
from captioner.decoding.ensemble import Ensembles, encode
from captioner.decoding.hypotheses import Hypothesis, collect
from captioner.decoding.ranking import AsWords, rank
from captioner.decoding.search import begin
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.models import CaptionModel
from captioner.models.fast.linear import repeated_calls
from captioner.text.directions import Direction


def generate(
    models: Sequence[CaptionModel],
    features: Features,
    settings: DecodeSettings,
    cider: CiderD | None = None,
    as_words: AsWords = list,
) -> list[list[Hypothesis]]:
    """Each image's candidates from all directions, best first. Several models are an ensemble."""
    return decode(encode(models, features, settings.weights), settings, cider, as_words)


@torch.no_grad()
def decode(
    ensembles: Ensembles,
    settings: DecodeSettings,
    cider: CiderD | None = None,
    as_words: AsWords = list,
) -> list[list[Hypothesis]]:
    """`generate`, for a batch that is already encoded."""
    found = search_all(ensembles, settings).values()
    candidates = [[h for beam in beams for h in beam] for beams in zip(*found, strict=True)]
    return rank(candidates, ensembles, settings, cider, as_words)


@torch.no_grad()
def search_all(
    ensembles: Ensembles, settings: DecodeSettings
) -> dict[Direction, list[list[Hypothesis]]]:
    """Each image's sentences in each direction. Directions share a batch where that is faster."""
    chosen = [ensembles[direction] for direction in settings.searched(ensembles)]
    together = len(chosen) == 2 and chosen[0].can_join(chosen[1])
    found = {}
    for batch in [chosen] if together else [[ensemble] for ensemble in chosen]:
        if settings.capture and batch[0].device.type == "cuda":
            tokens, scores = replay(batch, settings)
        else:
            with repeated_calls():
                tokens, scores = begin(batch, settings).run()
        shares = (result.cpu().chunk(len(batch)) for result in (tokens, scores))
        for one, its_tokens, its_scores in zip(batch, *shares, strict=True):
            found[one.direction] = collect(its_tokens, its_scores, one.direction, one.special.end)
    return found
