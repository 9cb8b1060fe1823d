"""How sure a model was of each token that it wrote, and where it looked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from captioner.data.features import Features
from captioner.data.sentences import Sentences
from captioner.decoding.ensemble import Ensembles, SearchState
from captioner.decoding.hypotheses import Hypothesis, in_reading_order
from captioner.models.interface import StepOptions
from extract.base.errors import CaptionerError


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
        sentences = Sentences.of(
            [[c.ids] for c in captions], model.special, direction, ensemble.device
        )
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
