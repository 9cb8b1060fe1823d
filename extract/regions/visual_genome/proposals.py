"""From the proposal head's outputs to boxes, by each layout's own rules."""

import math

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image, nms

STRIDE = 16
NUM_ANCHORS = 12  # reference boxes at each position of the backbone's map
CANDIDATES = 6000
PROPOSAL_IOU = 0.7
_CAFFE_MIN_SIDE = 16  # in pixels of the original image
_RATIOS = (0.5, 1, 2)  # height over width
_DETECTRON2_MAX_LOG_GROWTH = math.log(1000 / 16)

Size = tuple[int, int]  # the height and width of the network's input


def caffe_anchors() -> Tensor:
    """[12, 4]: the anchors that the network was trained with."""
    sides = []
    for ratio in _RATIOS:
        width = round(STRIDE / math.sqrt(ratio))
        sides += [(width * scale, round(width * ratio) * scale) for scale in (4, 8, 16, 32)]
    reach = (torch.tensor(sides) - 1) / 2
    return (STRIDE - 1) / 2 + torch.cat([-reach, reach], dim=1)


def detectron2_anchors() -> Tensor:
    """[12, 4]: the anchors of airsplay's configuration."""
    sides = [
        (size / math.sqrt(ratio), size * math.sqrt(ratio))
        for size in (64, 128, 256, 512)
        for ratio in _RATIOS
    ]
    reach = torch.tensor(sides) / 2
    return torch.cat([-reach, reach], dim=1)


def by_anchor(anchors: Tensor, logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Anchors [A, 4], scores [A] and deltas [A, 4], ordered by row, column and anchor.

    From anchors [12, 4] and the head's outputs, [1, 12 or 24, h, w] and [1, 48, h, w].
    """
    if logits.shape[1] == 2 * NUM_ANCHORS:  # Caffe's pairs, the background's channels first
        logits = logits.unflatten(1, (2, NUM_ANCHORS)).softmax(dim=1)[:, 1]
    steps = [torch.arange(count, device=anchors.device) * STRIDE for count in logits.shape[2:]]
    y, x = torch.meshgrid(steps, indexing="ij")
    tiled = torch.stack([x, y, x, y], dim=-1).view(-1, 1, 4) + anchors
    scores, deltas = logits.permute(0, 2, 3, 1), deltas.permute(0, 2, 3, 1)
    return tiled.view(-1, 4), scores.flatten(), deltas.reshape(-1, 4)


def caffe_proposals(
    anchors: Tensor, scores: Tensor, deltas: Tensor, size: Size, scale: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Boxes [P, 4] and scores [P], best first. Small boxes go before the candidates are picked."""
    boxes = _decode(anchors, deltas[:, :2], deltas[:, 2:], end_pixel=1)
    boxes = clip_boxes_to_image(boxes, (size[0] - 1, size[1] - 1))
    min_side = _CAFFE_MIN_SIDE * scale
    large = (_sides(boxes) + 1 >= min_side).all(dim=1).nonzero()[:, 0]  # a GPU's one wait
    boxes, scores = _candidates(boxes[large], scores[large])
    keep = nms(with_end_pixel(boxes), scores, PROPOSAL_IOU)[:limit]
    return boxes[keep], scores[keep]


def detectron2_proposals(
    anchors: Tensor, scores: Tensor, deltas: Tensor, size: Size, limit: int
) -> tuple[Tensor, Tensor]:
    """As `caffe_proposals`, but only empty boxes go, after the candidates are picked."""
    log_growth = deltas[:, 2:].clamp(max=_DETECTRON2_MAX_LOG_GROWTH)
    boxes = _decode(anchors, deltas[:, :2], log_growth, end_pixel=0)
    boxes, scores = _candidates(clip_boxes_to_image(boxes, size), scores)
    filled = (_sides(boxes) > 0).all(dim=1).nonzero()[:, 0]
    boxes, scores = boxes[filled], scores[filled]
    keep = nms(boxes, scores, PROPOSAL_IOU)[:limit]
    return boxes[keep], scores[keep]


def with_end_pixel(boxes: Tensor) -> Tensor:
    """Boxes on which torchvision's overlap equals Caffe's, whose sides are x2 - x1 + 1."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + 1], dim=1)


def _decode(anchors: Tensor, shift: Tensor, log_growth: Tensor, end_pixel: int) -> Tensor:
    sides = _sides(anchors) + end_pixel
    centres = anchors[:, :2] + sides / 2 + shift * sides
    reach = sides * log_growth.exp() / 2
    return torch.cat([centres - reach, centres + reach], dim=1)


def _candidates(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    best = scores.argsort(descending=True, stable=True)[:CANDIDATES]
    return boxes[best], scores[best]


def _sides(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]
