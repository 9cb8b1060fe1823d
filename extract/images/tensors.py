"""Images as network input."""

from collections.abc import Sequence

import torch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def normalised(images: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    """Bytes [B, H, W, 3] to [B, 3, H, W], channels last."""
    statistics = torch.tensor([mean, std], device=images.device)
    return images.float().div_(255).sub_(statistics[0]).div_(statistics[1]).permute(0, 3, 1, 2)
