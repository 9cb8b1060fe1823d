"""How sure a model was of each token that it wrote."""

from collections.abc import Sequence

import numpy as np
import torch

from captioner.decoding.ensemble import Ensembles
from captioner.decoding.hypotheses import Hypothesis, in_reading_order


@torch.no_grad()
def token_log_probs(ensembles: Ensembles, captions: Sequence[Hypothesis]) -> list[np.ndarray]:
    """For each image's caption, [tokens] under the decoder that wrote it. The end token is last."""
    found = {}
    ends = np.cumsum([caption.length for caption in captions])[:-1]
    for direction in {caption.direction for caption in captions}:
        values, _ = ensembles[direction].token_log_probs([[c.ids] for c in captions])
        found[direction] = np.split(values.cpu().numpy(), ends)
    return [in_reading_order(found[c.direction][n], c.direction) for n, c in enumerate(captions)]
