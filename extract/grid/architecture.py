"""What the grid needs of a backbone, whichever library defines it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.networks.weights import Weights
from extract.settings import GridSettings


class Preprocessing(NamedTuple):
    size: int
    filter: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def changed(self, settings: GridSettings) -> "Preprocessing":
        resampling = self.filter if settings.filter == "own" else settings.filter
        return self._replace(size=settings.size or self.size, filter=resampling)


class Architecture(NamedTuple):
    """A backbone under a view's settings.

    Its network takes pixels [B, 3, size, size] to a list: the map, and then perhaps [B, pooled].
    """

    name: str  # the same wherever its files are
    steps: Preprocessing
    width: int  # Its map is [B, width, side, side].
    side: int
    pooled: int  # the pooled vector's width; 0 if it has none, or none is wanted
    gflop: float
    network: Callable[[Weights], nn.Module]
    published: str | None = None  # the hub's name for the weights of a timm model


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


def of_patches(
    name: str, config: Any, steps: Preprocessing, pooled: bool, network: Callable[..., nn.Module]
) -> Architecture:
    """A vision transformer, whose `config` has the names of transformers' config.json."""
    if steps.size < config.patch_size:
        raise ExtractError(f"{name} needs a size of at least {config.patch_size}")
    width, side = config.hidden_size, steps.size // config.patch_size
    gflop = 24e-9 * width**2 * config.num_hidden_layers * side**2
    return Architecture(name, steps, width, side, width if pooled else 0, gflop, network)


def as_map(tokens: Tensor, side: int) -> Tensor:
    """[B, class tokens + side x side, C] to [B, C, side, side]."""
    return tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
