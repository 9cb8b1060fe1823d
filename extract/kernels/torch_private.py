"""Every call into torch's private API: oneDNN's operators, and CUDA's fused LSTM cell.

torch may change them in any release, so each is first tried on a small case. Where that fails,
callers take torch's plain layers; int8 has none, and is refused.
"""

import functools
import logging
import platform
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from extract.base.settings import PLAIN_VARIABLE, plain_requested

logger = logging.getLogger(__name__)

Geometry = tuple[Any, Any, Any, int]  # a convolution's padding, stride, dilation and groups


def usable(probe: Callable[..., None], *arguments: Hashable) -> bool:
    """Whether to use the operators that `probe` tries. It is called once, and raises if not."""
    return not plain_requested() and _passes_probe(probe, *arguments)


def has_onednn() -> bool:
    x86 = platform.machine() in ("x86_64", "AMD64")
    return x86 and torch.backends.mkldnn.is_available() and usable(_onednn_probe)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. torch has no public way to ask."""
    ask = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    allowed = not plain_requested() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return allowed and ask is not None and bool(ask())


def packing_pays_on_many_rows() -> bool:
    """In float32. Without AVX-512, torch's plain product is then up to a quarter faster."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def plain_products_are_slow() -> bool:
    """In float32 they are MKL's, which leaves AVX-512 unused on AMD's CPUs: half oneDNN's speed."""
    return packing_pays_on_many_rows() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def pack_linear(weight: Tensor, typical_rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)


def linear(rows: Tensor, packed: Tensor, bias: Tensor | None, gelu: str = "") -> Tensor:
    """`packed` may also be a plain matrix, or the transpose of one.

    `gelu` is the approximation, "none" or "tanh", of one that is to follow.
    """
    activation = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, activation, [], gelu)


def pack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def int8_linear(rows: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """Bytes [..., in], where 128 stands for 0, to float32 [..., out] times `scales` [out]."""
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def int8_weight_limit() -> int:
    """The largest weight that is multiplied exactly, or 0 if none is.

    Without VNNI, pairs of products are added in 16 bits, which weights past 63 can overflow.
    """
    rows = torch.full((64, 256), 255, dtype=torch.uint8)
    for limit in (127, 63) if has_onednn() else ():
        with suppress(Exception):  # A changed private API may fail in any way.
            packed = pack_int8(torch.full((64, 256), limit, dtype=torch.int8))
            if (int8_linear(rows, packed, torch.ones(64)) == 256 * 127 * limit).all():
                return limit
    return 0


def pack_convolution(weight: Tensor, geometry: Geometry, input_shape: Sequence[int]) -> Tensor:
    """The best layout depends on the input's size; any is correct."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(input_shape))


def convolution(
    inputs: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    relu: bool,
    added: Tensor | None,
) -> Tensor:
    """The convolution, plus `added`, then perhaps a ReLU."""
    operator = torch.ops.mkldnn._convolution_pointwise
    activation: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
    if added is None:
        return operator(inputs, packed, bias, *geometry, *activation)
    return operator.binary(inputs, added, packed, bias, *geometry, "add", 1, *activation)


def fused_lstm_cell(gates: Tensor, more_gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """torch's public cell cannot be given its gates. Its caller probes this on each device."""
    hidden, cell, _ = torch.ops.aten._thnn_fused_lstm_cell(gates, more_gates, cell)
    return hidden, cell


@functools.cache
def _passes_probe(probe: Callable[..., None], *arguments: Hashable) -> bool:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            probe(*arguments)
    except Exception as error:  # A changed private API may fail in any way.
        logger.warning(
            "torch %s's private operators fail their check (%s, in %s), so the slower plain layers "
            "are used; %s=1 chooses those without this warning",
            *(torch.__version__, type(error).__name__, probe.__name__.strip("_"), PLAIN_VARIABLE),
        )
        return False
    return True


def _onednn_probe() -> None:
    def made_up(*shape: int) -> Tensor:  # not random, which would disturb the caller's generator
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float32, device="cpu").sin().view(shape)

    def check(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
        if found.shape != expected.shape or not torch.allclose(found, expected, atol=tolerance):
            raise ArithmeticError

    rows, weight, bias = made_up(3, 16), made_up(8, 16), made_up(8)
    packed, plain = pack_linear(weight, 3), functional.linear(rows, weight, bias)
    check(linear(rows, packed, bias), plain)
    check(linear(rows.T.contiguous().T, weight.T.contiguous().T, bias), plain)
    check(linear(rows, packed, bias, "tanh"), functional.gelu(plain, approximate="tanh"))
    check(linear(rows, packed, bias, "none"), functional.gelu(plain))
    if has_bfloat16():
        halved = linear(rows.bfloat16(), pack_linear(weight.bfloat16(), 3), bias.bfloat16())
        check(halved.float(), plain, 0.2)
    pixels = made_up(1, 5, 5, 8).permute(0, 3, 1, 2)
    kernel, geometry = made_up(8, 8, 3, 3), ((1, 1), (1, 1), (1, 1), 1)
    packed = pack_convolution(kernel, geometry, pixels.shape)
    plain = functional.conv2d(pixels, kernel, bias, padding=1)
    check(convolution(pixels, packed, bias, geometry, False, None), plain)
    check(convolution(pixels, packed, bias, geometry, True, pixels), (plain + pixels).relu())
