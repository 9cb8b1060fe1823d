"""A box's confidence: its best probability among the classes in whose NMS it survives."""

import torch
from torchvision.ops import nms

from extract.regions.visual_genome.proposals import with_end_pixel

CLASS_IOU = 0.3


def box_confidence(
    boxes: torch.Tensor, probabilities: torch.Tensor, threshold: float, min_boxes: int
) -> torch.Tensor:
    """[P, 4] and [P, classes] to [P]; exact for every box that the 10-100 rule can keep.

    A class cannot lift any box above its own best probability. So classes are taken best first,
    until the rest can reach neither the threshold nor the `min_boxes` best boxes.
    """
    boxes = with_end_pixel(boxes)
    confidence = probabilities.new_zeros(len(boxes))
    rank = min(min_boxes, len(boxes))
    ceilings, classes = probabilities.amax(dim=0).sort(descending=True)
    for ceiling, class_id in zip(ceilings, classes, strict=True):
        if ceiling < threshold and ceiling < confidence.topk(rank).values[-1]:
            break
        scores = probabilities[:, class_id]
        survivors = nms(boxes, scores, CLASS_IOU)
        confidence[survivors] = torch.maximum(confidence[survivors], scores[survivors])
    return confidence
