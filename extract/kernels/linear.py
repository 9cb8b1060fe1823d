"""Faster linear layers on a CPU, in floating point or in 8-bit integers.

Weights are cast and laid out for the kernel once, not at every call. The kernel also does a GELU
that follows, while its input is still in the cache.
"""

import functools
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from extract.base.errors import ExtractError
from extract.kernels import torch_private

_TYPICAL_ROWS = 784  # four images of 196 tokens
_MANY_TOKENS = 128
_BLOCK = 32  # channels that are turned together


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
            return functional.gelu(rows, approximate=self.gelu) if self.gelu else rows
        if dtype not in self._packed:
            weight, bias = self._layer.weight.to(dtype), self._layer.bias
            packed = torch_private.pack_linear(weight, _TYPICAL_ROWS)
            self._packed[dtype] = packed, None if bias is None else bias.to(dtype)
        return torch_private.linear(rows.to(dtype), *self._packed[dtype], self.gelu)


def int8_layers(network: nn.Module) -> set[nn.Linear]:
    """Those of its repeated blocks. The first and last layers are little work, and more fragile."""
    return {
        layer
        for name, layer in network.named_modules()
        if type(layer) is nn.Linear
        and layer.in_features % _BLOCK == 0
        and any(part.isdigit() for part in name.split(".")[:-1])
    }


def check_int8(name: str, network: nn.Module) -> None:
    linear = sum(weight.numel() for layer in int8_layers(network) for weight in layer.parameters())
    if 2 * linear < sum(weight.numel() for weight in network.parameters()):
        raise ExtractError(f"int8 is for transformer backbones, and {name} is not one")


def rounded_weight(layer: nn.Linear, limit: int) -> tuple[Tensor, Tensor]:
    """Turned, as integers [out, in] of at most `limit`; and their scales [out]."""
    weight, scales = turned(layer.weight.detach(), limit)
    return weight.div_(scales).round_().to(torch.int8), scales[:, 0]


def turned(rows: Tensor, limit: int = 127) -> tuple[Tensor, Tensor]:
    """[..., in], and the scales [..., 1] that bring each row's largest value to `limit`."""
    rows = (rows.reshape(-1, _BLOCK) @ _hadamard()).view(rows.shape).float()
    largest = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return rows, largest.clamp_min(1e-12) / limit


class Int8Forward:
    """A layer that multiplies 8-bit integers.

    A transformer has a few channels far larger than the rest, which would leave the others only a
    few levels. So rows and weights are first turned by one orthogonal matrix, which spreads each
    channel over its neighbours and leaves their product the same (Ashkboos et al. 2024, QuaRot).
    Each token has its own scale, so nothing is calibrated, and an image's features do not depend on
    its batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.gelu = ""  # the approximation of one that follows, if any
        whole, self._scales = rounded_weight(layer, torch_private.int8_weight_limit())
        self._packed, self._bias = torch_private.pack_int8(whole), layer.bias

    def __call__(self, rows: Tensor) -> Tensor:
        rows, scales = turned(rows)
        # 128 stands for 0, and a cast rounds down. torch is slow to cast a float to a byte.
        whole = rows.mul_(1 / scales).add_(128.5).short().byte()
        product = torch_private.int8_linear(whole, self._packed, self._scales).mul_(scales)
        if self._bias is not None:
            product.add_(self._bias)
        # The tanh approximation, within 0.001 of this, is the slower in torch.
        return functional.gelu(product) if self.gelu else product


@functools.cache
def _hadamard() -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(_BLOCK)] for i in range(_BLOCK)]
    return torch.tensor(signs) / _BLOCK**0.5
