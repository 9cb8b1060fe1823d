"""Faster linear layers on a CPU.

Weights are cast and laid out for the kernel once, not at every call. The kernel also does a GELU
that follows, while its input is still in the cache.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from extract.kernels import torch_private
from extract.kernels.int8 import Int8Forward, int8_layers

_TYPICAL_ROWS = 784  # four images of 196 tokens
_MANY_TOKENS = 128


def pack_linears(network: nn.Module, int8: bool = False) -> nn.Module:
    """In place, for inference, on a network that is already on its device."""
    if not torch_private.has_onednn():
        return network
    rounded = int8_layers(network) if int8 else set()
    packed: dict[nn.Module, _PackedForward | Int8Forward] = {}
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu":
            kind = Int8Forward if layer in rounded else _PackedForward
            layer.forward = packed[layer] = kind(layer)  # type: ignore[assignment]
    for chain in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for number, (layer, after) in enumerate(pairwise(chain), 1):
            if layer in packed and type(after) is nn.GELU:
                packed[layer].gelu, chain[number] = after.approximate, nn.Identity()
    return network


class _PackedForward:
    """The layer itself stays, since some networks read its attributes."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer, self.gelu = layer, ""  # the approximation of one that follows, if any
        self._packed: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, rows: Tensor) -> Tensor:
        reduced = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if reduced else torch.float32
        if reduced:
            pays = dtype == torch.bfloat16 and torch_private.has_bfloat16()
        else:  # By one image's rows, so that its batch does not choose its kernel.
            few = rows.shape[1:-1].numel() < _MANY_TOKENS
            pays = few or torch_private.packing_pays_on_many_rows()
        if not pays:
            rows = nn.Linear.forward(self._layer, rows)
            return nn.functional.gelu(rows, approximate=self.gelu) if self.gelu else rows
        if dtype not in self._packed:
            weight, bias = self._layer.weight.to(dtype), self._layer.bias
            packed = torch_private.pack_linear(weight, _TYPICAL_ROWS)
            self._packed[dtype] = packed, None if bias is None else bias.to(dtype)
        return torch_private.linear(rows.to(dtype), *self._packed[dtype], self.gelu)
