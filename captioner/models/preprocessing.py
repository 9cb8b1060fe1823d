"""From stored features to those that a model encodes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import View
from captioner.data.packing import Packing


class Standardiser(nn.Module):
    """Square roots, at unit mean square in each vector, less the training split's mean.

    Raw features are sparse, with a few huge values and a large part that all images share. A small
    model takes epochs to see past those.
    """

    mean: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, rows: Tensor) -> Tensor:
        """[rows, width] to [rows, width]."""
        # The root's slope is infinite at 0, where most features are.
        roots = rows.abs().clamp_min(torch.finfo(rows.dtype).tiny).sqrt() * rows.sign()
        return functional.normalize(roots) * rows.shape[1] ** 0.5 - self.mean


def without_some_cells(grid: View, share: float) -> View:
    """Each image keeps a random part of its cells, in a random order."""
    packing, device = grid.packing, grid.rows.device
    draws = torch.rand(packing.groups, packing.slots, device=device)
    if packing.dense:
        cells = [packing.slots] * packing.groups
    else:  # an imported grid whose size varies
        cells = packing.mask.sum(1).tolist()
        draws.masked_fill_(~packing.mask, 2)  # padding comes last
    kept = Packing.of_counts([max(1, round(count * (1 - share))) for count in cells], device)
    rows = packing.pad(torch.arange(len(packing), device=device))  # [images, most cells]
    return grid.select(kept.pack(rows.gather(1, draws.argsort(1)[:, : kept.slots])), kept)
