"""Linear layers that multiply 8-bit integers, on a CPU.

A transformer has a few channels far larger than the rest, which would leave the others only a few
levels. So rows and weights are first turned by one orthogonal matrix, which spreads each channel
over its neighbours and leaves their product the same (Ashkboos et al. 2024, QuaRot). Each token has
its own scale, so nothing is calibrated, and an image's features do not depend on its batch.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from extract.base.errors import ExtractError
from extract.kernels import torch_private

_BLOCK = 32  # channels that are turned together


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
