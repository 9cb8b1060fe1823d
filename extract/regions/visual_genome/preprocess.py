"""An image as the Caffe network saw it: BGR, minus the means, resized as OpenCV does."""

import numpy as np
import torch
from PIL.Image import Image

_BGR_MEANS = (102.9801, 115.9465, 122.7717)
SMALLEST_SIDE = 3  # The stem leaves nothing of a thinner strip.


def input_size(height: int, width: int, min_size: int, max_size: int) -> tuple[int, int, float]:
    """The resized height and width, and the scale that both axes share."""
    scale = min_size / min(height, width)
    if round(scale * max(height, width)) > max_size:
        scale = max_size / max(height, width)
    height, width = (max(round(side * scale), SMALLEST_SIDE) for side in (height, width))
    return height, width, scale


def preprocess(image: Image, min_size: int, max_size: int) -> tuple[torch.Tensor, float]:
    """An RGB image to pixels [1, 3, H, W] and their scale."""
    height, width, scale = input_size(image.height, image.width, min_size, max_size)
    pixels = torch.from_numpy(np.array(image))  # [h, w, 3] uint8
    pixels = _resample(_resample(pixels, 0, height, scale), 1, width, scale)
    pixels = pixels.flip(2) - torch.tensor(_BGR_MEANS)
    return pixels[None].permute(0, 3, 1, 2), scale


def _resample(pixels: torch.Tensor, axis: int, size: int, scale: float) -> torch.Tensor:
    """Linear interpolation without antialiasing, edges replicated.

    torch's own cannot be told both the size and the scale: `interpolate` derives one from the
    other, and the kernel under it ignores the scale on an axis whose size does not change.
    """
    last = pixels.shape[axis] - 1
    source = ((torch.arange(size, dtype=torch.float64) + 0.5) / scale - 0.5).clamp(0, last)
    before = source.long()
    after = (before + 1).clamp(max=last)
    weight = (source - before).float().view(-1, *[1] * (2 - axis))
    return torch.lerp(
        pixels.index_select(axis, before).float(), pixels.index_select(axis, after).float(), weight
    )
