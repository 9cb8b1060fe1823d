"""Images as network input."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def normalised_batch(
    images: Sequence[Image.Image],
    size: tuple[int, int],
    device: torch.device,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> torch.Tensor:
    """Whole images resized to `size` (width, height): [B, 3, H, W], channels last."""
    pixels = np.stack([np.asarray(i.resize(size, Image.Resampling.BILINEAR)) for i in images])
    batch = torch.from_numpy(pixels).to(device).float().div_(255)  # [B, H, W, 3]
    batch.sub_(torch.tensor(mean, device=device)).div_(torch.tensor(std, device=device))
    return batch.permute(0, 3, 1, 2)
