"""From stored features to a model's width."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.dropout import Dropout
from captioner.models.layers.linear import Linear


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
        roots = rows.abs().sqrt_().copysign_(rows)
        return functional.normalize(roots, out=roots).mul_(rows.shape[1] ** 0.5).sub_(self.mean)


def without_some_cells(grid: Vectors, share: float) -> Vectors:
    """Each image keeps a random part of its cells. No model knows where a cell is."""
    images, cells = grid.packing.groups, grid.packing.slots
    if not grid.packing.dense:  # an imported grid whose size varies
        return grid
    count, device = max(1, round(cells * (1 - share))), grid.rows.device
    kept = torch.rand(images, cells, device=device).argsort(1)[:, :count]
    kept += cells * torch.arange(images, device=device)[:, None]
    rows = grid.rows.index_select(0, kept.flatten())
    return Vectors(rows, Packing.of_counts([count] * images, device))


def projection(
    features: int, width: int, dropout: float, norm: bool, *, relu: bool = True
) -> nn.Sequential:
    return nn.Sequential(
        Linear(features, width),
        nn.LayerNorm(width) if norm else nn.Identity(),
        nn.ReLU() if relu else nn.Identity(),
        Dropout(dropout),
    )
