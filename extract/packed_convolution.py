"""Convolutions whose weights are laid out for the CPU's kernel once, and not at every call."""

import platform

import torch
from torch import Tensor, nn

_CAN_PACK = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def pack_convolutions(network: nn.Module) -> nn.Module:
    """In place, for inference, on a network that is already on its device."""
    for layer in network.modules():
        if _CAN_PACK and type(layer) is nn.Conv2d and layer.weight.device.type == "cpu":
            plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
            if plain_padding:
                layer.forward = _PackedForward(layer)  # type: ignore[assignment]
    return network


class _PackedForward:
    """The layer itself stays, since some networks read its attributes."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._layer = layer
        self._geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self._packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return nn.Conv2d.forward(self._layer, inputs)
        kernels, layer = torch.ops.mkldnn, self._layer
        if self._packed is None:  # The best layout depends on the input's size; any is correct.
            shape = list(inputs.shape)
            self._packed = kernels._reorder_convolution_weight(layer.weight, *self._geometry, shape)
        return kernels._convolution_pointwise(
            inputs, self._packed, layer.bias, *self._geometry, "none", [], ""
        )
