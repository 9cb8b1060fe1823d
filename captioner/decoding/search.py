"""Beam search, greedy decoding and sampling, for a batch of images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from captioner.decoding.ensemble import Ensemble, SearchState
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.devices import launch_bound
from captioner.models.interface import StepOptions

_CHECK_INTERVAL = 4  # steps between asking an accelerator whether all is finished


class Search(ABC):
    """[images, k] sentences that grow by a token a step.

    All that changes from step to step is in tensors, the position included. So on an accelerator
    every step is the same sequence of kernels, and never makes the host wait.
    """

    def __init__(self, ensemble: Ensemble, settings: DecodeSettings) -> None:
        self.rules = Rules(settings, ensemble.special, ensemble.predicts_ahead)
        self.settings, self.steps, self.end = settings, self.rules.steps, ensemble.special.end
        shape, device = (ensemble.images, settings.hypotheses), ensemble.device
        options = StepOptions(settings.lookahead, settings.normalise_lookahead)
        self.state = SearchState(ensemble, settings.hypotheses, options, self.steps)
        self.position = torch.zeros(1, dtype=torch.long, device=device)  # tokens so far
        self.tokens = torch.full((*shape, self.steps), self.end, device=device)
        self.newest = torch.full(shape, ensemble.special.start, device=device)
        self.alive = torch.ones(shape, dtype=torch.bool, device=device)
        self._back = torch.arange(-2, 0, device=device)  # to the last two tokens
        if not self.state.skips_dead:
            # The host does not know the position, so the device looks the rules up in a table.
            self._bars = torch.zeros(3, ensemble.models[0].written_ids, device=device)
            for row, length in zip(self._bars.split(1), (0, 1, self.steps - 1), strict=True):
                self._bar(row, length)
            self._row_at = torch.arange(self.steps, device=device).clamp_(max=1)
            self._row_at[-1:].fill_(2)

    @abstractmethod
    def step(self) -> None:
        """Choose the next tokens, `write` them, and say which sentences are still `alive`."""

    @abstractmethod
    def result(self) -> tuple[Tensor, Tensor]:
        """Tokens [images, k, steps], and log-probabilities [images, k]: -inf for no sentence."""

    def run(self) -> tuple[Tensor, Tensor]:
        self.step()
        finish(self.step, lambda: self.alive, self.steps)
        return self.result()

    def tensors(self) -> dict[object, Tensor]:
        """Among them, all that one step hands to the next."""
        own: dict[object, Tensor] = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        states = enumerate(self.state.states)
        return {**own, **{(n, name): t for n, state in states for name, t in state.items()}}

    def next_log_probs(self, parents: Tensor | None = None) -> Tensor:
        """[rows, vocabulary], with -inf for whatever the rules do not let come next."""
        log_probs = self.state.advance(self.newest, self.alive, parents)
        if self.state.skips_dead:
            self._bar(log_probs, int(self.position))
        else:
            log_probs += self._bars.index_select(0, self._row_at.index_select(0, self.position))
        if self.settings.block_trigrams and self.steps > 3:
            history = self.state.rows.pack(self.tokens)
            places = (self.position + self._back).clamp_min(0)
            tokens, repeats = self.rules.repeats(history, history.index_select(1, places))
            log_probs.scatter_add_(1, tokens, torch.where(repeats, -math.inf, 0.0))
        return log_probs

    def write(self, tokens: Tensor) -> None:
        """Add [images, k] tokens."""
        self.tokens.index_copy_(2, self.position, tokens[..., None])
        self.newest, self.position = tokens, self.position + 1

    def _bar(self, log_probs: Tensor, length: int) -> None:
        for ids in self.rules.barred(length):
            log_probs[:, ids].fill_(-math.inf)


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


def begin(ensembles: Sequence[Ensemble], settings: DecodeSettings) -> Search:
    """One search for ensembles that can be joined, before its first step."""
    method = BeamSearch if settings.method == "beam" else Sampling
    return method(reduce(Ensemble.join, ensembles), settings)


def finish(step: Callable[[], None], alive: Callable[[], Tensor], steps: int) -> None:
    """Take each step after the first, until no sentence is alive."""
    interval = _CHECK_INTERVAL if launch_bound(alive().device) else 1
    for done in range(1, steps):
        if done % interval == 0 and not alive().any():
            break
        step()
