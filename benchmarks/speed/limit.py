"""How fast some work could be, were it only its matrix products and its optimiser.

Each takes as long as its arithmetic at the machine's best rate, or as moving its largest operand
through memory, whichever is the longer. The second errs high where a cache holds the operand.
"""

import pkgutil
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed.contestant import Done, Setup, Work
from extract.kernels import torch_private

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "_linear_pointwise": 0, "addmm": 1, "baddbmm": 1}
_ADAM_PASSES = 7  # It reads weights, gradients and two moments, and writes three of them.


def limit(setup: Setup, entry: str, **options: Any) -> Work:
    work = pkgutil.resolve_name(f"{__package__}.{entry}")(setup, **options)
    dtype = getattr(torch, options.get("precision", "float32"))

    def count(number: int) -> Done:
        with Costs() as costs:
            done = work(number)
        operations, moved = torch.tensor(costs.found, dtype=torch.float64).T
        peak, bandwidth = _peak(setup, dtype), _bandwidth(setup)
        seconds = torch.maximum(operations / peak, moved / bandwidth)
        waiting = seconds[operations / peak < seconds].sum() / seconds.sum()
        totals = {"GFLOP": operations.sum(), "GFLOP/s": peak, "GB": moved.sum(), "GB/s": bandwidth}
        notes = {name: float(value) / 1e9 for name, value in totals.items()}
        notes["memory share"] = float(waiting)
        notes |= {name: size for name, size in done.notes.items() if name == "batch size"}
        return Done(done.items, done.check, notes, seconds=float(seconds.sum()))

    return count


class Costs(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, int]] = []  # operations and bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in _FIRST_FACTOR:
            left, right = args[_FIRST_FACTOR[name] :][:2]
            largest = max(x.numel() for x in (left, right, result)) * result.itemsize
            self.found.append((2 * result.numel() * left.shape[-1], largest))
        elif name == "_fused_adamw_":
            self.found.append((0, _ADAM_PASSES * sum(weights.nbytes for weights in args[0])))
        return result


def _peak(setup: Setup, dtype: torch.dtype) -> float:
    """Operations a second, on two large matrices, by the faster of torch's libraries."""
    side = 256 if setup.tiny else 2048 if setup.device == "cpu" else 8192
    matrix = torch.randn(side, side, device=setup.device, dtype=dtype)
    ways = [lambda: matrix @ matrix]
    if matrix.is_cpu and torch_private.has_onednn():
        packed = torch_private.pack_linear(matrix, side)
        ways.append(lambda: torch_private.linear(matrix, packed, None))
    return 2 * side**3 / min(map(_best_seconds, ways))


def _bandwidth(setup: Setup) -> float:
    """Bytes a second, in reading more than any cache holds."""
    values = torch.ones(1 << (16 if setup.tiny else 27), device=setup.device)
    return values.nbytes / _best_seconds(values.sum)


def _best_seconds(compute: Callable[[], torch.Tensor]) -> float:
    return min(timeit.repeat(lambda: compute().flatten()[0].item(), number=1, repeat=3))
