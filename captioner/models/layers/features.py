"""From an input to a model's width."""

from torch import nn

from captioner.models.layers.basic import Dropout, Linear


def projection(
    features: int, width: int, dropout: float, norm: bool, *, relu: bool = True
) -> nn.Sequential:
    return nn.Sequential(
        Linear(features, width),
        nn.LayerNorm(width) if norm else nn.Identity(),
        nn.ReLU() if relu else nn.Identity(),
        Dropout(dropout),
    )


def rectified(layer: nn.Module, dropout: float) -> nn.Sequential:
    return nn.Sequential(layer, nn.ReLU(), Dropout(dropout))
