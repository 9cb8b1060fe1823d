"""The 12 reference boxes at each position of the backbone's map."""

import math

import torch

from extract.regions.visual_genome.layouts import STRIDE

_RATIOS = (0.5, 1, 2)  # height over width


def caffe_anchors() -> torch.Tensor:
    """[12, 4]: the anchors that the network was trained with."""
    sides = []
    for ratio in _RATIOS:
        width = round(STRIDE / math.sqrt(ratio))
        sides += [(width * scale, round(width * ratio) * scale) for scale in (4, 8, 16, 32)]
    reach = (torch.tensor(sides) - 1) / 2
    return (STRIDE - 1) / 2 + torch.cat([-reach, reach], dim=1)


def detectron2_anchors() -> torch.Tensor:
    """[12, 4]: what airsplay's configuration means when its checkpoint stores no anchors."""
    sides = [
        (size / math.sqrt(ratio), size * math.sqrt(ratio))
        for size in (64, 128, 256, 512)
        for ratio in _RATIOS
    ]
    reach = torch.tensor(sides) / 2
    return torch.cat([-reach, reach], dim=1)


def tile_anchors(anchors: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[12, 4] to [rows * columns * 12, 4], ordered by row, column and anchor."""
    y, x = torch.meshgrid(
        torch.arange(rows, device=anchors.device) * STRIDE,
        torch.arange(columns, device=anchors.device) * STRIDE,
        indexing="ij",
    )
    return (torch.stack([x, y, x, y], dim=-1).view(-1, 1, 4) + anchors).view(-1, 4)
