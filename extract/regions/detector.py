"""The rule that bounds every detector's number of regions."""

import torch

from extract.settings import RegionSettings


def select_regions(confidence: torch.Tensor, settings: RegionSettings) -> torch.Tensor:
    """The 10-100 rule: indices of the boxes to keep, given each one's confidence [P].

    Boxes that reach the threshold stay in their order. If they are too few or too many, the
    nearest allowed number of best boxes is taken, by falling confidence.
    """
    passing = torch.nonzero(confidence >= settings.threshold).squeeze(1)
    count = min(max(len(passing), settings.min_boxes), settings.max_boxes)
    if count == len(passing):
        return passing
    return torch.argsort(confidence, descending=True, stable=True)[:count]
