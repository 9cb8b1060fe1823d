"""Beam search and sampling for one image, in numpy. A test holds them equal to torch's."""

import math
from typing import Any, Protocol

import numpy as np

from captioner.decoding.hypotheses import Hypothesis
from captioner.decoding.settings import DecodeSettings
from captioner.text.directions import Direction, TokenIds, oriented
from captioner.text.vocabulary import END, UNKNOWN


class Stepper(Protocol):
    direction: Direction

    def start(self) -> Any:
        """The state of one hypothesis."""

    def step(self, state: Any, parents: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each of `tokens` continues the hypothesis in `parents`: [hypotheses, vocabulary]."""


def search(
    decoder: Stepper, settings: DecodeSettings, chance: np.random.Generator, predicts_ahead: bool
) -> list[Hypothesis]:
    """A beam's sentences come best first."""
    steps, k, penalty = settings.max_words + 1, settings.hypotheses, settings.length_penalty
    overshoots = predicts_ahead and not settings.normalise_lookahead
    most_gain = math.log1p(settings.lookahead) if overshoots else 0.0
    alive: list[tuple[int, TokenIds, float]] = [(0, (), 0.0)] * (
        1 if settings.method == "beam" else k
    )
    done: list[Hypothesis] = []
    state = decoder.start()

    def rank(found: Hypothesis) -> float:
        return found.logprob / found.length**penalty

    while alive:
        parents, sentences, scores = zip(*alive, strict=True)
        newest = np.array([words[-1] if words else END for words in sentences])
        log_probs, state = decoder.step(state, np.array(parents), newest)
        for row, words in zip(log_probs, sentences, strict=True):
            _bar(row, words, settings)
        totals = log_probs + np.array(scores, np.float32)[:, None]
        alive = []
        for parent, word in _choices(log_probs, totals, settings, chance):
            words, total = sentences[parent], float(totals[parent, word])
            if total > -math.inf and word == END:
                done.append(
                    Hypothesis(oriented(words, decoder.direction), total, decoder.direction)
                )
            elif total > -math.inf:
                alive.append((parent, (*words, word), total))
        if settings.method == "beam":
            done = sorted(done, key=rank, reverse=True)[:k]
            # As in `BeamSearch`: only what can still be among the k best goes on.
            worst = rank(done[-1]) if len(done) == k else -math.inf
            best = [total + most_gain * (steps - len(words)) for _, words, total in alive]
            hopes = zip(alive, best, strict=True)
            alive = [one for one, most in hopes if max(most, most / steps**penalty) > worst]
    return done


def _choices(
    log_probs: np.ndarray, totals: np.ndarray, settings: DecodeSettings, chance: np.random.Generator
) -> list[tuple[int, int]]:
    """Which hypotheses go on, and with which words."""
    if settings.method == "greedy":
        return [*enumerate(log_probs.argmax(1).tolist())]
    if settings.method == "sample":
        drawn = (chance.choice(len(row), p=truncated(row, settings)) for row in log_probs)
        return [*enumerate(map(int, drawn))]
    flat = -totals.ravel()
    best = np.argpartition(flat, min(settings.beam, len(flat)) - 1)[: settings.beam]
    return [divmod(int(place), totals.shape[1]) for place in best[np.argsort(flat[best])]]


def _bar(log_probs: np.ndarray, words: TokenIds, settings: DecodeSettings) -> None:
    """Rule out, in [vocabulary], whatever cannot follow these words."""
    log_probs[[UNKNOWN] if words else [UNKNOWN, END]] = -math.inf
    if len(words) == settings.max_words:
        log_probs[END + 1 :] = -math.inf
    if settings.block_trigrams:
        said = [words[n + 2] for n in range(len(words) - 2) if words[n : n + 2] == words[-2:]]
        log_probs[said] = -math.inf


def truncated(log_probs: np.ndarray, settings: DecodeSettings) -> np.ndarray:
    """The distribution [vocabulary] after temperature, then top-k, then the nucleus."""
    logits = log_probs.astype(float) / settings.temperature
    if 0 < settings.top_k < len(logits):
        logits[logits < np.sort(logits)[-settings.top_k]] = -math.inf
    probs = np.exp(logits - logits.max())
    order = np.argsort(-probs)
    before = (np.cumsum(probs[order]) - probs[order]) / probs.sum()
    if settings.top_p < 1:
        probs[order[before >= settings.top_p]] = 0
    return probs / probs.sum()
