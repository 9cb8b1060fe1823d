"""The `backbone` extractor: a network's last map over the whole image, averaged to a grid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional

from extract.base.errors import ExtractError
from extract.grid import from_timm, from_transformers, siglip
from extract.grid.architecture import Architecture
from extract.images.pixels import resized
from extract.interface import Description, Grid
from extract.kernels import torch_private
from extract.kernels.convolution import pack_convolutions
from extract.kernels.linear import check_int8, pack_linears
from extract.networks.hub import Repository
from extract.networks.inference import at_precision, normalised
from extract.networks.vision_part import vision_weights
from extract.networks.weights import Weights
from extract.settings import GRID_SIDE, GridSettings, Precision

Settings = GridSettings


def describe(settings: GridSettings) -> Description:
    architecture, repository = find_architecture(settings)
    steps, pooled = architecture.steps, architecture.pooled
    side = settings.side or architecture.side
    weights = find_weights(settings)
    identity = {"backbone": architecture.name, "weights": weights.digest, "size": steps.size}
    provenance = weights.provenance(settings.weights)
    if repository:
        provenance |= {"backbone": repository.place, "revision": repository.revision}
    if repository or (steps.filter, side, pooled) != ("bilinear", GRID_SIDE, 0):
        # Without these, a view is bilinear, 7x7 and not pooled.
        identity |= {"extractor": "backbone", "filter": steps.filter, "side": side}
        identity |= {"pooled": bool(pooled), "mean": [*steps.mean], "std": [*steps.std]}
    return Description(
        kind="grid",
        width=architecture.width,
        identity=identity,
        provenance=provenance,
        shape=(side, side),
        pooled=pooled,
        gflop=architecture.gflop,
    )


def find_weights(settings: GridSettings) -> Weights:
    if settings.weights:
        return Weights.named(settings.weights)
    architecture, repository = find_architecture(settings)
    if repository:
        return vision_weights(repository)
    if not architecture.published:
        raise ExtractError(f"{architecture.name} has no published weights; set weights=FILE")
    return Repository(architecture.published, settings.revision).weights()


class GridNetwork(nn.Module):
    """Bytes [B, size, size, 3] to a list: the cells [B, cells, C], and then perhaps [B, C']."""

    def __init__(self, settings: GridSettings) -> None:
        super().__init__()
        architecture, _ = find_architecture(settings)
        self.steps, self._side = architecture.steps, settings.side or architecture.side
        self.network: Any = architecture.network(find_weights(settings))

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        feature_map, *pooled = self.network(normalised(images, self.steps.mean, self.steps.std))
        cells = functional.adaptive_avg_pool2d(feature_map.float(), self._side)
        return [cells.flatten(2).transpose(1, 2), *pooled]


class GridBackbone:
    def __init__(self, settings: GridSettings, device: torch.device, precision: Precision) -> None:
        whole = GridNetwork(settings).to(device)
        if int8 := precision == "int8":
            if device.type != "cpu" or not torch_private.int8_weight_limit():
                raise ExtractError("precision int8 needs an x86 CPU with oneDNN; choose another")
            check_int8(settings.backbone, whole)
            precision = "bfloat16" if torch_private.has_bfloat16() else "float32"  # of the rest
        pack_linears(pack_convolutions(whole.network), int8)
        self._steps, self._device = whole.steps, device
        self._network = at_precision(whole, device, precision)

    def prepare(self, image: Image) -> np.ndarray:
        return resized(image, (self._steps.size, self._steps.size), self._steps.filter)

    def run(self, inputs: Sequence[np.ndarray]) -> list[Grid]:
        outputs = self._network(torch.from_numpy(np.stack(inputs)).to(self._device))
        arrays = [part.float().cpu().numpy() for part in outputs]
        return [Grid(*parts) for parts in zip(*arrays, strict=True)]


build = GridBackbone


def find_architecture(settings: GridSettings) -> tuple[Architecture, Repository | None]:
    """A name of timm's own needs no files but its weights."""
    if from_timm.is_timm_name(settings.backbone):
        return from_timm.architecture(settings.backbone, {}, settings), None
    if "/" not in (name := settings.backbone) and not Path(name).expanduser().is_dir():
        raise ExtractError(f"timm has no model called {name!r}; nor is it a folder, or OWNER/NAME")
    repository = Repository.at(name, settings.revision)
    saved = repository.read_json("config.json")
    if "architecture" in saved:
        return from_timm.architecture(str(saved["architecture"]), saved, settings), repository
    if saved.get("model_type") in ("siglip", "siglip_vision_model"):
        return siglip.architecture(repository, saved, settings), repository
    if "model_type" in saved:
        return from_transformers.architecture(repository, saved, settings), repository
    raise ExtractError(f"{repository.place}: its config.json is neither timm's nor transformers'")
