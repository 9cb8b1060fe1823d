"""Batched beam search."""

import math

import torch
from torch import Tensor

from captioner.decoding.ensemble import Ensemble
from captioner.decoding.search import Search
from captioner.decoding.settings import DecodeSettings


class BeamSearch(Search):
    """Finds each image's best sentences, best first, at most `settings.beam` of them.

    Every step keeps the k likeliest continuations, and sets aside those that end. A hypothesis is
    dropped only once nothing could lift it among the k best finished ones, so the result is that
    of running every step.
    """

    def __init__(self, ensemble: Ensemble, settings: DecodeSettings) -> None:
        super().__init__(ensemble, settings)
        self._scores = torch.full_like(self.alive, -math.inf, dtype=torch.float32)
        self._done_scores, self._done_ranks = self._scores.clone(), self._scores.clone()
        self._done_tokens, self._parents = self.tokens.clone(), torch.zeros_like(self.newest)
        self._scores[:, 0].fill_(0)
        self.alive = self._scores > -math.inf

    def step(self) -> None:
        k = self.settings.beam
        log_probs, rows = self.next_log_probs(self._parents), self.state.rows
        best, tokens = log_probs.topk(min(k, log_probs.shape[1]))  # [rows, choices]
        totals = self._scores[..., None] + rows.pad(best, -math.inf)  # [images, k, choices]
        scores, picks = totals.flatten(1).topk(k)
        self._parents = picks // best.shape[1]
        self.tokens = _take(self.tokens, self._parents)
        self.write(rows.pad(tokens).flatten(1).gather(1, picks))

        going = self.newest != self.end
        ended = scores.masked_fill(going, -math.inf)
        ranks = self.rules.rank(ended, self.position)
        self._done_ranks, kept = torch.cat([self._done_ranks, ranks], 1).topk(k)
        self._done_scores = torch.cat([self._done_scores, ended], 1).gather(1, kept)
        self._done_tokens = _take(torch.cat([self._done_tokens, self.tokens], 1), kept)

        self.alive = going & (self.rules.ceiling(scores, self.position) > self._done_ranks[:, -1:])
        self._scores = scores.masked_fill_(~self.alive, -math.inf)

    def result(self) -> tuple[Tensor, Tensor]:
        return self._done_tokens, self._done_scores


def _take(tokens: Tensor, picks: Tensor) -> Tensor:
    """[images, n, steps] and [images, k] to [images, k, steps]."""
    return tokens.gather(1, picks[..., None].expand(-1, -1, tokens.shape[2]))
