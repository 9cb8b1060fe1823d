"""The int8 layers of `extract.kernels`, in ONNX's operators. They can be exported, but not run."""

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from extract.kernels.linear import check_int8, int8_layers, rounded_weight, turned

_WEIGHT_LIMIT = 63  # A bundle may meet a CPU without VNNI, where larger weights overflow.


def round_for_export(name: str, network: nn.Module) -> None:
    """In place. Each layer itself stays, since some networks read its attributes."""
    check_int8(name, network)
    for layer in int8_layers(network):
        layer.rounded = rounded = _Int8Linear(layer)
        layer.forward = rounded.forward  # type: ignore[method-assign]


class _Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        whole, scales = rounded_weight(layer, _WEIGHT_LIMIT)
        self.whole, self.scales = nn.Buffer(whole.T.contiguous()), nn.Buffer(scales)
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        rows, scales = turned(input.flatten(0, -2))
        zero = torch.tensor(128, dtype=torch.uint8)
        whole = symbolic(
            "QuantizeLinear",
            (rows, scales[:, 0], zero.expand(len(rows))),
            {"axis": 0},
            dtype=torch.uint8,
            shape=rows.shape,
        )
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (whole, self.whole, torch.ones(()), self.scales, zero),
            dtype=torch.float32,
            shape=(len(rows), len(self.scales)),
            version=1,
        )
        product = (product * scales).unflatten(0, input.shape[:-1])
        return product if self.bias is None else product + self.bias
