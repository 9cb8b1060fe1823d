"""What beam search and sampling share: the sentences so far, and the tokens that may come next."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from captioner.decoding.ensemble import Ensemble, SearchState
from captioner.decoding.rules import Rules
from captioner.decoding.settings import DecodeSettings
from captioner.models.fast.launches import launch_bound
from captioner.models.interface import StepOptions

_CHECK_INTERVAL = 4  # steps between asking an accelerator whether all is finished


class Search(ABC):
    """[images, k] sentences that grow by a token a step.

    All that changes from step to step is in tensors, the position included. So on an accelerator
    every step is the same sequence of kernels, and never makes the host wait.
    """

    def __init__(self, ensemble: Ensemble, settings: DecodeSettings) -> None:
        predicts_ahead = any(decoder.predicts_ahead for decoder, _ in ensemble.members)
        self.rules = Rules(settings, ensemble.special, predicts_ahead)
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
            self._bars = torch.zeros(3, ensemble.models[0].vocabulary_size, device=device)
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
        for ask in checks(self.steps, self.position.device):
            if ask and not self.alive.any():
                break
            self.step()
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


def checks(steps: int, device: torch.device) -> Iterator[bool]:
    """For each step after the first, whether to ask beforehand if any sentence is still alive."""
    interval = _CHECK_INTERVAL if launch_bound(device) else 1
    return (done % interval == 0 for done in range(1, steps))
