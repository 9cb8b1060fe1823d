"""Greedy decoding and sampling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from captioner.decoding.ensemble import Ensemble
from captioner.decoding.search import Search
from captioner.decoding.settings import DecodeSettings


@dataclass(frozen=True, kw_only=True)
class SamplesThenGreedy(DecodeSettings):
    """Each image's samples are followed by its greedy sentence, which spares a second search."""

    @property
    def hypotheses(self) -> int:
        return self.samples + 1


class Sampling(Search):
    """Draws with torch's global generator, or takes the likeliest token if the method is greedy."""

    def __init__(self, ensemble: Ensemble, settings: DecodeSettings) -> None:
        super().__init__(ensemble, settings)
        self.scores = torch.zeros_like(self.alive, dtype=torch.float32)

    def step(self) -> None:
        log_probs, rows = self.next_log_probs(), self.state.rows
        greedy = self.settings.method == "greedy"
        tokens = log_probs.argmax(1) if greedy else draw(truncated(log_probs, self.settings))
        if isinstance(self.settings, SamplesThenGreedy):
            tokens = tokens.where(rows.index % rows.slots < rows.slots - 1, log_probs.argmax(1))
        chosen = rows.pad(log_probs.gather(1, tokens[:, None])[:, 0])
        ended = ~self.alive
        self.scores = self.scores + chosen.masked_fill_(ended, 0)
        self.write(rows.pad(tokens).masked_fill_(ended, self.end))
        self.alive = self.newest != self.end

    def result(self) -> tuple[Tensor, Tensor]:
        return self.tokens, self.scores


def truncated(log_probs: Tensor, settings: DecodeSettings) -> Tensor:
    """The distribution [rows, vocabulary] after temperature, then top-k, then the nucleus."""
    logits = log_probs / settings.temperature
    if 0 < settings.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[:, -1:], -math.inf)
    probs = logits.softmax(1)
    if settings.top_p < 1:
        ordered, order = probs.sort(1, descending=True)
        ordered = ordered * (ordered.cumsum(1) - ordered < settings.top_p)
        probs = probs.scatter(1, order, ordered / ordered.sum(1, keepdim=True))
    return probs


def draw(probs: Tensor) -> Tensor:
    """One token a row. `torch.multinomial` would draw a random number for every token."""
    cumulative = probs.cumsum(1)
    point = (1 - torch.rand_like(cumulative[:, -1:])) * cumulative[:, -1:]  # in (0, total]
    tokens = torch.searchsorted(cumulative, point).clamp_(max=probs.shape[1] - 1)
    # A GPU's parallel sum can rise by rounding at a token of probability 0.
    return torch.where(probs.gather(1, tokens)[:, 0] > 0, tokens[:, 0], probs.argmax(1))
