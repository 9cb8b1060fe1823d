"""From an input to a model's width."""

from torch import nn

from captioner.models.layers import Dropout, Linear


def projection(
    features: int, width: int, dropout: float, norm: bool, *, relu: bool = True
) -> nn.Sequential:
    return nn.Sequential(
        Linear(features, width),
        nn.LayerNorm(width) if norm else nn.Identity(),
        nn.ReLU() if relu else nn.Identity(),
        Dropout(dropout),
    )
