"""Beam search and sampling in numpy, for ONNX and for steering. Unsteered, they equal torch's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from captioner.decoding.ranking import Found, Hypothesis
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.decoding.steering import Automaton
from captioner.names.best import BestNames
from captioner.text.vocabulary import Direction, oriented
from extract.base.errors import SettingsError


class Stepper(NamedTuple):
    direction: Direction
    start: Any  # the state of one hypothesis for each image
    # A state, and each new token's parent and id, to [hypotheses, vocabulary] and the next state.
    step: Callable[[Any, np.ndarray, np.ndarray], tuple[np.ndarray, Any]]


def search(
    decoder: Stepper,
    rules: Rules,
    chance: np.random.Generator,
    names: Sequence[BestNames],
    automaton: Automaton | None = None,
) -> Found:
    """Each image's sentences; a beam's come best first. Several images need an `automaton`."""
    settings, k, direction = rules.settings, rules.settings.hypotheses, decoder.direction
    draws = settings.method == "sample"
    parents = images = np.arange(len(names)).repeat(k if draws else 1)
    history = np.full((len(parents), 1), rules.special.start)  # [hypotheses, 1 + tokens]
    scores, state = np.zeros(len(parents), np.float32), decoder.start
    done: Found = [[] for _ in names]

    def merit(sentence: Hypothesis) -> float:
        return rules.rank(sentence.logprob, sentence.length)

    while len(parents):
        log_probs, state = decoder.step(state, parents, history[:, -1])
        for ids in rules.barred(history.shape[1] - 1):
            log_probs[:, ids] = -math.inf
        if settings.block_trigrams:
            said, repeats = rules.repeats(history[:, 1:], history[:, -2:])
            log_probs[repeats.nonzero()[0], said[repeats]] = -math.inf
        totals = log_probs + scores[:, None]
        if automaton:
            # Each state has a beam of its own (Anderson et al. 2017), so a required word is tried
            # at every place, and the model has the rest of the sentence to fit it in.
            beams: defaultdict[object, list[Any]] = defaultdict(list)
            for row, image in enumerate(images.tolist()):
                said = tuple(history[row, 1:].tolist())
                liking = _shuffled(totals[row], settings, chance) if draws else totals[row]
                for token, to in automaton.moves(said, liking, k, direction, names[image]):
                    beams[row if draws else (image, to)].append((to[1], -liking[token], row, token))
            kept = [move for beam in beams.values() for move in sorted(beam)[: 1 if draws else k]]
            parents, tokens = np.array([move[2:] for move in kept], int).reshape(-1, 2).T
        else:
            parents, tokens = _choices(log_probs, totals, settings, chance)
        history, scores = np.column_stack([history[parents], tokens]), totals[parents, tokens]
        images, ended, possible = images[parents], tokens == rules.special.end, scores > -math.inf
        for row in np.flatnonzero(ended & possible).tolist():
            sentence = oriented(tuple(history[row, 1:-1].tolist()), direction)
            done[images[row]].append(Hypothesis(sentence, float(scores[row]), direction))
        alive = possible & ~ended
        if not draws:  # As in `BeamSearch`: only what can be among the k goes on.
            done = [sorted(its, key=merit, reverse=True)[:k] for its in done]
            worst = np.array([merit(its[-1]) if len(its) == k else -math.inf for its in done])
            alive &= rules.ceiling(scores.astype(float), history.shape[1] - 1) > worst[images]
        parents, history, scores, images = (x[alive] for x in (parents, history, scores, images))
    if automaton and not all(done):
        raise SettingsError("no caption fits; ask for less, or raise decode.max_words")
    return [[h.placed(own) for h in its] for its, own in zip(done, names, strict=True)]


def _shuffled(scores: np.ndarray, settings: DecodeSettings, chance: np.random.Generator) -> Any:
    """The highest of any ids is a draw among them. Those that truncation drops come last."""
    probs, noise = truncated(scores, settings), chance.gumbel(size=len(scores))
    return np.where(probs > 0, np.log(probs.clip(1e-300)) + noise, scores - 1000)


def _choices(
    log_probs: np.ndarray, totals: np.ndarray, settings: DecodeSettings, chance: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which hypotheses go on, and with which tokens."""
    if settings.method == "sample":
        drawn = [chance.choice(len(row), p=truncated(row, settings)) for row in log_probs]
        return np.arange(len(totals)), np.array(drawn)
    flat, k = -totals.ravel(), settings.hypotheses  # Greedy decoding is a beam of one.
    best = np.argpartition(flat, min(k, len(flat)) - 1)[:k]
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
