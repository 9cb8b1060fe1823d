"""timm's networks."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.grid.architecture import Outputs, Preprocessing, as_map
from extract.networks.inference import fold_batch_norm, seeded_initialisation
from extract.networks.weights import Weights, read_state_dict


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


class TimmArchitecture:
    def __init__(self, name: str, saved: dict[str, Any] | None = None) -> None:
        """`saved` is the config.json of a model that timm has saved."""
        if not is_timm_name(name):
            raise ExtractError(f"timm has no model called {name!r}")
        self.name, self._arguments = name, (saved or {}).get("model_args", {})
        known = _timm().get_pretrained_cfg(name)
        self._config = vars(known or _timm().models.PretrainedCfg()).copy()
        self._config |= (saved or {}).get("pretrained_cfg", {})
        self.repository: str | None = self._config["hf_hub_id"]
        size, mean, std = (self._config[key] for key in ("input_size", "mean", "std"))
        self.preprocessing = Preprocessing(
            size[-1], self._config["interpolation"], tuple(mean), tuple(std)
        )
        # They come from a file, and `create_model` would open whatever these name.
        if unsafe := [
            key for key in self._arguments if key.startswith(("pretr", "check", "cache"))
        ]:
            raise ExtractError(f"{name}: its config.json sets {unsafe[0]}, which is not read")

    def outputs(self, size: int) -> Outputs:
        if self._config["fixed_input_size"] and size != self.preprocessing.size:
            raise ExtractError(f"{self.name} takes one size: set size={self.preprocessing.size}")
        model, output, pooled = self._trace(size)
        _, width, side, _ = _map_reader(model, output, self.name)(output).shape
        # Each weight is used about once for each cell of the stage that holds most of them.
        parameters = sum(parameter.numel() for parameter in model.parameters())
        gflop = 2e-9 * parameters * max(side, size // 16) ** 2
        return Outputs(width, side, pooled.shape[1] if pooled.ndim == 2 else 0, gflop)

    def network(self, weights: Weights, size: int, pooled: bool) -> nn.Module:
        with seeded_initialisation():
            model = _create(self.name, self._arguments)
            if weights.path:
                self._load(model, weights)
        shapes_only, output, _ = self._trace(size)
        return fold_batch_norm(
            _Features(model, _map_reader(shapes_only, output, self.name), pooled)
        )

    def _trace(self, size: int) -> tuple[Any, Tensor, Tensor]:
        return _trace(self.name, json.dumps(self._arguments), size)

    def _load(self, model: nn.Module, weights: Weights) -> None:
        assert weights.path
        state, name = read_state_dict(weights.path), self.name
        for key, tensor in model.state_dict().items():
            if key.endswith("num_batches_tracked"):
                continue
            if key not in state or state[key].shape != tensor.shape:
                found = f"has shape {list(state[key].shape)}" if key in state else "is missing"
                raise ExtractError(f"{weights.path}: not weights of {name}: {key} {found}")
        heads = self._config["classifier"] or ()
        heads = heads if isinstance(heads, str) else tuple(heads)
        unused = model.load_state_dict(state, strict=False).unexpected_keys
        if others := {key for key in unused if not key.startswith(heads)}:
            # Without classes, some heads lose more than their last layer.
            others -= _create(name, self._arguments, classes=1).state_dict().keys()
        if others:
            raise ExtractError(f"{weights.path}: not weights of {name}, which has no {min(others)}")


class _Features(nn.Module):
    def __init__(self, model: Any, read_map: Callable[[Tensor], Tensor], pooled: bool) -> None:
        super().__init__()
        self.model, self._read_map, self._pooled = model, read_map, pooled

    def forward(self, pixels: Tensor) -> list[Tensor]:
        output = self.model.forward_features(pixels)
        if self._pooled:
            return [self._read_map(output), self.model.forward_head(output, pre_logits=True)]
        return [self._read_map(output)]


def _create(name: str, arguments: dict[str, Any], classes: int = 0) -> Any:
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


def _map_reader(model: Any, output: Any, name: str) -> Callable[[Tensor], Tensor]:
    """How to get [B, C, H, W] from an output like this, where the model says enough to be sure."""
    shape, width = list(getattr(output, "shape", ())), model.num_features
    if len(shape) == 4:
        if (
            getattr(model, "output_fmt", None) == "NHWC"
            or shape[1] == shape[2] != shape[3] == width
        ):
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
