"""How to turn a model's word distributions into captions. It needs no torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from captioner.text.vocabulary import Direction, SpecialIds
from extract.base.errors import SettingsError
from extract.base.settings import require

MAX_WORDS = 1024

Array = Any  # a tensor for the batched search, and numpy's for a bundle's


@dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    method: Literal["beam", "greedy", "sample"] = "beam"  # how each direction finds its candidates
    beam: int = 3  # candidates in each direction
    samples: int = 5  # drawn in each direction
    temperature: float = 1.0  # for sampling; applied first
    top_k: int = 0  # then only the likeliest words are kept; 0 keeps all
    top_p: float = 1.0  # then only the likeliest that hold this much probability
    max_words: int = 18  # the longest caption, in words or subwords
    min_words: int = 0  # the shortest caption, in whole words
    length_penalty: float = 0.0  # a finished sentence scores log-probability / tokens ** this
    block_trigrams: bool = False  # no three words come twice
    direction: Literal["all", "forward", "backward"] = "all"  # the decoders that write
    # how the caption is chosen among the candidates
    ranking: Literal["total", "per-token", "joint", "consensus"] = "total"
    lookahead: float = 0.5  # λ, for models that predict forward
    normalise_lookahead: bool = False  # divide p2 + λ p3 by 1 + λ
    weights: tuple[float, ...] = ()  # of an ensemble's runs, in order; none means equal ones
    capture: bool = False  # on CUDA, replay the search's steps from CUDA graphs

    def __post_init__(self) -> None:
        require(1 <= self.beam <= 1000, "beam must be from 1 to 1000")
        require(1 <= self.samples <= 1000, "samples must be from 1 to 1000")
        require(self.temperature > 0, "temperature must be above 0")
        require(self.top_k >= 0, "top_k must not be negative")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        require(1 <= self.max_words <= MAX_WORDS, f"max_words must be from 1 to {MAX_WORDS}")
        require(0 <= self.min_words <= self.max_words, "min_words must be from 0 to max_words")
        require(0 <= self.length_penalty <= 5, "length_penalty must be from 0 to 5")
        require(all(weight > 0 for weight in self.weights), "weights must be above 0")
        require(self.lookahead >= 0, "lookahead must not be negative")

    @property
    def hypotheses(self) -> int:
        """How many each direction yields, at most."""
        return {"beam": self.beam, "greedy": 1, "sample": self.samples}[self.method]

    def searched(self, directions: Iterable[Direction]) -> list[Direction]:
        """Those of a model's directions that write."""
        chosen = [name for name in directions if self.direction in ("all", name)]
        if not chosen:
            raise SettingsError(f"decode.direction: this model has no {self.direction} decoder")
        return chosen


@dataclass(frozen=True)
class Rules:
    """What every search asks: which tokens may come next, and how high a sentence may rise."""

    settings: DecodeSettings
    special: SpecialIds
    predicts_ahead: bool = False  # whether any decoder of the search does

    @property
    def steps(self) -> int:
        """The most tokens in a sentence, with the end token."""
        return self.settings.max_words + 1

    def barred(self, length: int) -> list[slice]:
        """The ids that cannot follow `length` tokens. No sentence is empty, or too long."""
        end = self.special.end
        if length == self.settings.max_words:
            return [slice(end), slice(end + 1, None)]
        ids = self.special.never_written + ([] if length else [end])
        return [slice(token, token + 1) for token in ids]

    def repeats(self, history: Array, last_two: Array) -> tuple[Array, Array]:
        """Each trigram's last token, and whether writing it next would repeat that trigram.

        `history` is [rows, n], perhaps filled up with end tokens. Both results are [rows, n - 2].
        """
        first, second, third = history[:, :-2], history[:, 1:-1], history[:, 2:]
        begun = (first == last_two[:, :1]) & (second == last_two[:, 1:])
        return third, begun & (third != self.special.end)

    def rank(self, scores: Array, length: Array) -> Array:
        """Of finished sentences, from their log-probabilities and their number of tokens."""
        penalty = self.settings.length_penalty
        return scores / length**penalty if penalty else scores

    def ceiling(self, scores: Array, length: Array) -> Array:
        """The highest rank that unfinished sentences could still reach."""
        settings = self.settings
        if self.predicts_ahead and settings.lookahead and not settings.normalise_lookahead:
            # A step's probabilities then sum to over 1, so a token can raise the score.
            scores = scores + math.log1p(settings.lookahead) * (self.steps - length)
        return scores.clip(min=self.rank(scores, self.steps)) if settings.length_penalty else scores
