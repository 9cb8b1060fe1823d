"""Beam search and sampling for one image, in numpy. A test holds them equal to torch's."""

import math
from typing import Any, Protocol

import numpy as np

from captioner.decoding.ranking import Hypothesis
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.text.vocabulary import Direction, oriented


class Stepper(Protocol):
    direction: Direction

    def start(self) -> Any:
        """The state of one hypothesis."""

    def step(self, state: Any, parents: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each of `tokens` continues the hypothesis in `parents`: [hypotheses, vocabulary]."""


def search(decoder: Stepper, rules: Rules, chance: np.random.Generator) -> list[Hypothesis]:
    """A beam's sentences come best first."""
    settings, k, direction = rules.settings, rules.settings.hypotheses, decoder.direction
    parents = np.zeros(1 if settings.method == "beam" else k, int)
    history = np.full((len(parents), 1), rules.special.start)  # [hypotheses, 1 + tokens]
    scores, state = np.zeros(len(parents), np.float32), decoder.start()
    done: list[Hypothesis] = []
    while len(parents):
        log_probs, state = decoder.step(state, parents, history[:, -1])
        for ids in rules.barred(history.shape[1] - 1):
            log_probs[:, ids] = -math.inf
        if settings.block_trigrams:
            said, repeats = rules.repeats(history[:, 1:], history[:, -2:])
            log_probs[repeats.nonzero()[0], said[repeats]] = -math.inf
        totals = log_probs + scores[:, None]
        parents, tokens = _choices(log_probs, totals, settings, chance)
        history, scores = np.column_stack([history[parents], tokens]), totals[parents, tokens]
        ended, possible = tokens == rules.special.end, scores > -math.inf
        for row in np.flatnonzero(ended & possible):
            sentence = oriented(tuple(history[row, 1:-1].tolist()), direction)
            done.append(Hypothesis(sentence, float(scores[row]), direction))
        alive = possible & ~ended
        if settings.method == "beam":
            done = sorted(done, key=lambda h: rules.rank(h.logprob, h.length), reverse=True)[:k]
            if len(done) == k:  # As in `BeamSearch`: only what can still be among them goes on.
                worst = rules.rank(done[-1].logprob, done[-1].length)
                alive &= rules.ceiling(scores.astype(float), history.shape[1] - 1) > worst
        parents, history, scores = parents[alive], history[alive], scores[alive]
    return done


def _choices(
    log_probs: np.ndarray, totals: np.ndarray, settings: DecodeSettings, chance: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which hypotheses go on, and with which tokens."""
    if settings.method == "greedy":
        return np.arange(len(totals)), log_probs.argmax(1)
    if settings.method == "sample":
        drawn = [chance.choice(len(row), p=truncated(row, settings)) for row in log_probs]
        return np.arange(len(totals)), np.array(drawn)
    flat = -totals.ravel()
    best = np.argpartition(flat, min(settings.beam, len(flat)) - 1)[: settings.beam]
    return np.divmod(best[np.argsort(flat[best])], totals.shape[1])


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
