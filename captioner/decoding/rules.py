"""What every search asks: which tokens may come next, and how high a sentence may still rise.

It needs no torch. An `Array` is a tensor for the batched search, and numpy's for a bundle's.
"""

import math
from dataclasses import dataclass
from typing import Any

from captioner.decoding.settings import DecodeSettings
from captioner.text.vocabulary import SpecialIds

Array = Any


@dataclass(frozen=True)
class Rules:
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
