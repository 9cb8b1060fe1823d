"""Finished sentences, and the choice among an image's. It needs no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.names.best import BestNames
from captioner.text.codec import Codec, Lexicon
from captioner.text.vocabulary import Direction, TokenIds
from extract.base.errors import CaptionerError


@dataclass(frozen=True)
class Hypothesis:
    ids: TokenIds  # in reading order
    logprob: float  # under the decoder that wrote it, end token included
    direction: Direction
    score: float | None = field(default=None, compare=False)  # by which it was ranked
    names: BestNames = field(default=BestNames(), compare=False)  # of its picture

    @property
    def length(self) -> int:
        """In tokens, with the end token."""
        return len(self.ids) + 1

    def placed(self, names: BestNames) -> "Hypothesis":
        """As a search found it, but with the ids that a codec can spell."""
        return replace(self, ids=names.by_place(self.ids), names=names) if names.places else self


Found = list[list[Hypothesis]]  # each image's


def in_reading_order(by_token: np.ndarray, direction: Direction) -> np.ndarray:
    """[tokens, ...] as a decoder wrote them. The end token stays last."""
    return by_token if direction == "forward" else np.concatenate([by_token[-2::-1], by_token[-1:]])


def confidence(caption: Hypothesis, log_probs: np.ndarray, codec: Codec) -> float:
    """From 0 to 1: the geometric mean of its tokens' probabilities.

    A model can be fluent about what is not there. So with names, half of that must be earned by
    saying what SigLIP sees.
    """
    fluency = math.exp(log_probs.mean(dtype=float))
    if not caption.names.places:
        return fluency
    return fluency * (1 + caption.names.share_in(codec.decode(caption.ids), codec)) / 2


class Reader(Protocol):
    def log_probs(self, sentences: Sequence[Sequence[TokenIds]]) -> Any:
        """Of each image's sentences under teacher forcing, as one flat tensor or array."""


class Corpus(Protocol):
    """What a run knows of its training captions. Only consensus reads it."""

    @property
    def cider(self) -> CiderD[int]: ...

    @property
    def lexicon(self) -> Lexicon: ...


def rank(
    candidates: Found,
    ensembles: Mapping[Direction, Reader],
    settings: DecodeSettings,
    run: Corpus | None = None,
) -> Found:
    """Each image's candidates, best first."""
    if not all(candidates):
        raise CaptionerError("the model gives no finite probabilities; its weights have diverged")
    if settings.ranking == "joint":
        scores = _joint_scores(candidates, ensembles)
    elif settings.ranking == "consensus":
        if run is None:
            raise CaptionerError("consensus ranking needs the training split's n-gram frequencies")
        words = (run.lexicon.as_words([h.ids for h in image]) for image in candidates)
        scores = [consensus_scores(sentences, run.cider) for sentences in words]
    else:
        power = 1.0 if settings.ranking == "per-token" else settings.length_penalty
        scores = [[h.logprob / h.length**power for h in image] for image in candidates]
    ranked = []
    for image, values in zip(candidates, scores, strict=True):
        scored = [replace(h, score=value) for h, value in zip(image, values, strict=True)]
        ranked.append(sorted(scored, key=lambda h: (h.score, h.logprob), reverse=True))
    return ranked


def consensus_scores(sentences: Sequence[TokenIds], cider: CiderD) -> list[float]:
    """Each sentence's expected CIDEr-D if the others were the references."""
    if len(sentences) == 1:
        return [0.0]
    # CIDEr-D is a mean over references, so a sentence's own part can be taken out again.
    groups, count = [sentences, *([ids] for ids in sentences)], len(sentences)
    scores = cider.score_batch(groups, groups)
    expected = (count * scores[:count] - scores[count:]) / (count - 1)
    return expected.round(12).tolist()  # so that probability settles a tie, not rounding error


def _joint_scores(candidates: Found, ensembles: Mapping[Direction, Reader]) -> list[list[float]]:
    """Log-probability per token, averaged over every direction's decoder."""
    distinct = [list(dict.fromkeys(h.ids for h in image)) for image in candidates]
    first, *others = (ensemble.log_probs(distinct) for ensemble in ensembles.values())
    values = iter((sum(others, first) / len(ensembles)).tolist())
    by_ids = [{ids: next(values) for ids in image} for image in distinct]
    return [
        [score[h.ids] / h.length for h in image]
        for image, score in zip(candidates, by_ids, strict=True)
    ]
