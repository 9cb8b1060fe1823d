"""timm's networks."""

import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.base.formats import Json
from extract.grid.architecture import Architecture, Preprocessing, as_map
from extract.networks.inference import fold_batch_norm, seeded_initialisation
from extract.networks.weights import Weights, read_state_dict
from extract.settings import GridSettings

MapReader = Callable[[Tensor], Tensor]


def is_timm_name(name: str) -> bool:
    if "/" in name:
        return False
    return _timm().is_model(name) and ("." not in name or name in _timm().list_pretrained())


def proper_name(name: str) -> str:
    """Without timm's prefixes. Some CLIP weights are right only in its QuickGELU variant."""
    name = re.sub(r"^(hf[-_]hub|local-dir):", "", name)
    if not is_timm_name(short := name.removeprefix("timm/")):
        return name
    notes = getattr(_timm().get_pretrained_cfg(short), "notes", None)
    variant = short.replace("_clip_", "_clip_quickgelu_")
    return variant if "quickgelu" in str(notes) and is_timm_name(variant) else short


def _timm() -> Any:
    """It takes seconds to import, and SigLIP does without it."""
    import timm

    return timm


def architecture(name: str, saved: Json, settings: GridSettings) -> Architecture:
    """`saved` is the config.json of a model that timm has saved, or empty."""
    if not is_timm_name(name):
        raise ExtractError(f"timm has no model called {name!r}")
    arguments = saved.get("model_args", {})
    # They come from a file, and `create_model` would open whatever these name.
    if unsafe := [key for key in arguments if key.startswith(("pretr", "check", "cache"))]:
        raise ExtractError(f"{name}: its config.json sets {unsafe[0]}, which is not read")
    known = _timm().get_pretrained_cfg(name) or _timm().models.PretrainedCfg()
    config = vars(known) | saved.get("pretrained_cfg", {})
    size, mean, std = config["input_size"][-1], tuple(config["mean"]), tuple(config["std"])
    steps = Preprocessing(size, config["interpolation"], mean, std).changed(settings)
    if config["fixed_input_size"] and steps.size != size:
        raise ExtractError(f"{name} takes one size: set size={size}")
    shapes_only, output, vector = _trace(name, json.dumps(arguments), steps.size)
    read_map = _map_reader(shapes_only, output, name)
    _, width, side, _ = read_map(output).shape
    pooled = vector.shape[1] if settings.pooled and vector.ndim == 2 else 0
    # Each weight is used about once for each cell of the stage that holds most of them.
    parameters = sum(parameter.numel() for parameter in shapes_only.parameters())
    gflop = 2e-9 * parameters * max(side, steps.size // 16) ** 2

    def network(weights: Weights) -> nn.Module:
        with seeded_initialisation():
            model = _create(name, arguments)
            if weights.path:
                _load(model, weights.path, name, arguments, config["classifier"] or ())
        return fold_batch_norm(_Features(model, read_map, pooled > 0))

    return Architecture(name, steps, width, side, pooled, gflop, network, config["hf_hub_id"])


def _load(model: nn.Module, path: Path, name: str, arguments: Json, heads: Any) -> None:
    """`heads` names its classifier or classifiers, which only the file has."""
    state = read_state_dict(path)
    for key, tensor in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            continue
        if key not in state or state[key].shape != tensor.shape:
            found = f"has shape {list(state[key].shape)}" if key in state else "is missing"
            raise ExtractError(f"{path}: not weights of {name}: {key} {found}")
    heads = heads if isinstance(heads, str) else tuple(heads)
    unused = model.load_state_dict(state, strict=False).unexpected_keys
    if others := {key for key in unused if not key.startswith(heads)}:
        # Without classes, some heads lose more than their last layer.
        others -= _create(name, arguments, classes=1).state_dict().keys()
    if others:
        raise ExtractError(f"{path}: not weights of {name}, which has no {min(others)}")


class _Features(nn.Module):
    def __init__(self, model: Any, read_map: MapReader, pooled: bool) -> None:
        super().__init__()
        self.model, self._read_map, self._pooled = model, read_map, pooled

    def forward(self, pixels: Tensor) -> list[Tensor]:
        output = self.model.forward_features(pixels)
        if self._pooled:
            return [self._read_map(output), self.model.forward_head(output, pre_logits=True)]
        return [self._read_map(output)]


def _create(name: str, arguments: Json, classes: int = 0) -> Any:
    return _timm().create_model(name, **arguments | {"num_classes": classes}).eval()


@functools.cache
def _trace(name: str, arguments: str, size: int) -> tuple[Any, Tensor, Tensor]:
    """The model and its two outputs, as shapes without values."""
    for device in ("meta", "cpu"):  # A few models look at their values, and cost a real run.
        try:
            with torch.device(device), torch.no_grad(), seeded_initialisation():
                model = _create(name, json.loads(arguments))
                output = model.forward_features(torch.zeros(1, 3, size, size))
                pooled = model.forward_head(output, pre_logits=True)
            return model.to("meta"), output, pooled
        except Exception as error:  # timm's thousand models fail in many ways.
            cause = str(error).partition("\n")[0]
    raise ExtractError(f"{name} cannot be used at size {size} ({cause})")


def _map_reader(model: Any, output: Any, name: str) -> MapReader:
    """How to get [B, C, H, W] from an output like this, where the model says enough to be sure."""
    shape, width = list(getattr(output, "shape", ())), model.num_features
    if len(shape) == 4:
        says_channels_last = getattr(model, "output_fmt", None) == "NHWC"
        if says_channels_last or shape[1] == shape[2] != shape[3] == width:
            return lambda features: features.permute(0, 3, 1, 2)
        if shape[2] == shape[3]:
            return lambda features: features
    if len(shape) == 3 and shape[2] == width and hasattr(model, "num_prefix_tokens"):
        cells = shape[1] - model.num_prefix_tokens
        if cells > 1 and (side := math.isqrt(cells)) ** 2 == cells:
            return lambda tokens: as_map(tokens, side)
    raise ExtractError(
        f"{name} gives {shape[1:] or type(output).__name__} for an image, which cannot be read "
        "as a grid; choose another backbone"
    )
