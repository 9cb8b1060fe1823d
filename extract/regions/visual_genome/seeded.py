"""Seeded weights for `regions.weights=random`, under which the reference outputs were made.

Each tensor depends on its key alone. The scales keep activations in range through 101 layers,
and spread the scores so that the selection rule has work to do.
"""

import math
import zlib

import numpy as np
import torch

from extract.regions.visual_genome.checkpoint import ANCHORS_KEY, Layout
from extract.regions.visual_genome.proposals import caffe_anchors

_GAINS = {
    "stem.conv1.weight": 1 / 64,
    "objectness_logits.weight": 0.25,
    "anchor_deltas.weight": 0.15,
    "cls_score.weight": 4,
    "bbox_pred.weight": 0.1,
}


def seeded_state(layout: Layout) -> dict[str, torch.Tensor]:
    return {key: seeded_tensor(key, shape) for key, shape in layout.shapes().items()}


def seeded_tensor(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    if key == ANCHORS_KEY:
        return caffe_anchors()
    uniform = np.random.default_rng(zlib.crc32(key.encode())).random(shape)
    signed = 2 * uniform - 1
    if key.endswith(".norm.running_var"):
        values = 0.01 * (0.5 + uniform)  # Small, so that a wrong epsilon shows.
    elif key.endswith(".norm.weight"):
        ends_backbone_block = key.startswith("backbone") and ".conv3." in key
        values = (0.04 if ends_backbone_block else 0.1) * (1 + 0.2 * signed)
    elif len(shape) == 1:
        values = 0.05 * signed
    else:
        gain = next((gain for ending, gain in _GAINS.items() if key.endswith(ending)), 1)
        centred = signed - signed.mean(axis=tuple(range(1, len(shape))), keepdims=True)
        values = gain * math.sqrt(6 / math.prod(shape[1:])) * centred
    return torch.from_numpy(values.astype(np.float32))
