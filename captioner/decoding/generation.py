"""Features to ranked sentences; how sure the model was of each token, and its attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.data.features import Features
from captioner.decoding.cuda_graphs import replay
from captioner.decoding.ensemble import Ensemble, Ensembles, SearchState, encode
from captioner.decoding.ranking import Corpus, Found, Hypothesis, in_reading_order, rank
from captioner.decoding.search import begin
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.decoding.steering import Automaton
from captioner.decoding.without_torch import Stepper, search
from captioner.models import CaptionModel
from captioner.models.fast.linear import repeated_calls
from captioner.models.interface import StepOptions
from captioner.text.vocabulary import Direction, oriented
from extract.base.errors import CaptionerError


def generate(models: Sequence[CaptionModel], features: Features, settings: DecodeSettings) -> Found:
    """Each image's candidates from all directions, best first. Several models are an ensemble."""
    return decode(encode(models, features, settings.weights), settings)


@torch.no_grad()
def decode(
    ensembles: Ensembles,
    settings: DecodeSettings,
    run: Corpus | None = None,
    automaton: Automaton | None = None,
) -> Found:
    """`generate`, for a batch that is already encoded."""
    if automaton:
        writers = (ensembles[direction] for direction in settings.searched(ensembles))
        found = [_steered(writer, settings, automaton) for writer in writers]
    else:
        found = [*search_all(ensembles, settings).values()]
    candidates = [[h for beam in beams for h in beam] for beams in zip(*found, strict=True)]
    return rank(candidates, ensembles, settings, run)


@repeated_calls()
def _steered(writer: Ensemble, settings: DecodeSettings, automaton: Automaton) -> Found:
    """The decoders step the whole batch for numpy's search, whose state is each row's place."""
    options, width = StepOptions(settings.lookahead, settings.normalise_lookahead), automaton.width
    decoders = SearchState(writer, width, options)

    def step(places: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> Any:
        (images, before), given = places[:, parents], np.zeros((3, writer.images, width), np.int64)
        slots = np.arange(len(images)) - images.searchsorted(images)
        given[:, images, slots] = tokens, np.ones_like(tokens), before
        newest, alive, sources = torch.from_numpy(given).to(writer.device)
        log_probs = decoders.advance(newest, alive > 0, sources)[decoders.rows.pack(alive) > 0]
        return log_probs.float().cpu().numpy(), np.stack([images, slots])

    seed = int(torch.randint(2**62, ())) if settings.method == "sample" else 0
    rules = Rules(settings, writer.special, writer.predicts_ahead)
    stepper = Stepper(writer.direction, np.indices((writer.images, 1))[..., 0], step)
    return search(stepper, rules, np.random.default_rng(seed), writer.names, automaton)


@torch.no_grad()
def search_all(ensembles: Ensembles, settings: DecodeSettings) -> dict[Direction, Found]:
    """Each image's sentences in each direction. Directions share a batch where that is faster."""
    chosen = [ensembles[direction] for direction in settings.searched(ensembles)]
    together = len(chosen) == 2 and chosen[0].can_join(chosen[1])
    found = {}
    for batch in [chosen] if together else [[ensemble] for ensemble in chosen]:
        if settings.capture and batch[0].device.type == "cuda":
            tokens, scores = replay(batch, settings)
        else:
            with repeated_calls():
                tokens, scores = begin(batch, settings).run()
        shares = (result.cpu().chunk(len(batch)) for result in (tokens, scores))
        for one, its_tokens, its_scores in zip(batch, *shares, strict=True):
            found[one.direction] = _finished(one, its_tokens, its_scores)
    return found


def _finished(writer: Ensemble, tokens: Tensor, logprobs: Tensor) -> Found:
    """Each image's hypotheses, from [images, k, steps] and [images, k]."""
    direction, end = writer.direction, writer.special.end
    return [
        [
            Hypothesis(oriented(row[: row.index(end)], direction), logprob, direction).placed(its)
            for row, logprob in zip(map(tuple, rows), scores, strict=True)
            if logprob > -math.inf
        ]
        for rows, scores, its in zip(tokens.tolist(), logprobs.tolist(), writer.names, strict=True)
    ]


@torch.no_grad()
def token_log_probs(ensembles: Ensembles, captions: Sequence[Hypothesis]) -> list[np.ndarray]:
    """For each image's caption, [tokens] under the decoder that wrote it. The end token is last."""
    found = {}
    ends = np.cumsum([caption.length for caption in captions])[:-1]
    for direction in {caption.direction for caption in captions}:
        values, _ = ensembles[direction].token_log_probs([[c.ids] for c in captions])
        found[direction] = np.split(values.cpu().numpy(), ends)
    return [in_reading_order(found[c.direction][n], c.direction) for n, c in enumerate(captions)]


@torch.no_grad()
def attention_weights(
    ensembles: Ensembles, features: Features, captions: Sequence[Hypothesis]
) -> list[np.ndarray]:
    """For each image's caption, [tokens, vectors] over the first model's first view.

    That model's decoder of the caption's direction reads it again, or else its forward one. The
    tokens are in reading order.
    """
    model = ensembles["forward"].models[0]
    if not model.has_attention:
        raise CaptionerError("this model has no attention to show")
    counts = features[model.views[0]].packing.mask.sum(1).tolist()
    readers = [c.direction if c.direction in model.directions else "forward" for c in captions]
    weights = {}
    for direction in set(readers):
        ensemble = replace(ensembles[direction], members=ensembles[direction].members[:1])
        sentences = ensemble.packed([[c.ids] for c in captions])
        inputs = sentences.tokens_by_sentence.pad(sentences.inputs)  # [images, steps]
        search = SearchState(ensemble, 1, StepOptions(attention=True), inputs.shape[1])
        steps = []
        for tokens in inputs[:, :-1].split(1, dim=1):
            search.advance(tokens, torch.ones_like(tokens, dtype=torch.bool))
            if search.attention is None:
                raise CaptionerError("this model gave no attention; set its has_attention to False")
            steps.append(search.attention)
        weights[direction] = torch.stack(steps, 1).float().cpu().numpy()
    found = []
    for image, (caption, direction) in enumerate(zip(captions, readers, strict=True)):
        rows = weights[direction][image, : len(caption.ids), : counts[image]]
        found.append(np.array(rows if direction == "forward" else rows[::-1]))
    return found
