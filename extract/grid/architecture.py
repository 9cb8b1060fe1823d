"""What the grid needs of a backbone, whichever library defines it."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image
from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.networks.weights import Weights


class Preprocessing(NamedTuple):
    size: int
    filter: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Outputs(NamedTuple):
    width: int
    side: int  # of the network's own map
    pooled: int  # the pooled vector's width
    gflop: float


class Architecture(Protocol):
    name: str  # the same wherever its files are
    preprocessing: Preprocessing  # its own

    def outputs(self, size: int) -> Outputs:
        """Refuses a size that it cannot take, and an output that is no grid."""

    def network(self, weights: Weights, size: int, pooled: bool) -> nn.Module:
        """Pixels [B, 3, size, size] to a list: the map [B, C, H, W], and then perhaps [B, C']."""


def preprocessing_of(processor: Any) -> Preprocessing:
    """`processor` has the names of transformers' preprocessor_config.json."""
    if not processor.do_rescale or abs(255 * processor.rescale_factor - 1) > 1e-6:
        raise ValueError("it does not scale pixels from 0 to 1")
    mean, std = processor.image_mean, processor.image_std
    if not processor.do_normalize:
        mean, std = (0, 0, 0), (1, 1, 1)
    if np.shape(mean) != (3,) or np.shape(std) != (3,):
        raise ValueError("image_mean and image_std must have three numbers each")
    # That of the network's input, so a crop's where the processor has one.
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    if hasattr(size, "get"):
        size = size.get("height") or size.get("shortest_edge")
    if not size:
        raise ValueError("its size has neither a height nor a shortest_edge")
    resampling = Image.Resampling(int(processor.resample)).name.lower()
    return Preprocessing(int(size), resampling, tuple(map(float, mean)), tuple(map(float, std)))


def patch_outputs(name: str, config: Any, size: int, pooled: bool = True) -> Outputs:
    """Of a vision transformer, whose `config` has the names of transformers' config.json."""
    if size < config.patch_size:
        raise ExtractError(f"{name} needs a size of at least {config.patch_size}")
    width, side = config.hidden_size, size // config.patch_size
    gflop = 24e-9 * width**2 * config.num_hidden_layers * side**2
    return Outputs(width, side, width if pooled else 0, gflop)


def as_map(tokens: Tensor, side: int) -> Tensor:
    """[B, class tokens + side x side, C] to [B, C, side, side]."""
    return tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
