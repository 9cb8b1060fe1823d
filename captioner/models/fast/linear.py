"""A linear layer that does not prepare its weights anew at every call.

- Inside `repeated_calls`, a layer that is called once for every token is cast, or laid out for the
  CPU's kernel, once, and its weight gradient is one product over all the calls. A CPU multiplies
  equal rows once.
- On a few rows, and wherever torch's float32 products are slow, oneDNN computes them and their
  gradients.
- Inside `one_cast`, all of a model's layers share a single cast to autocast's precision.
- `fused` computes several layers of one input as one product.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.devices import launch_bound
from captioner.models.layers import Linear
from captioner.models.layers.embedding import WordScores
from extract.kernels import torch_private

_SMALLEST_PACKED = 1 << 18  # weights; fewer stay in the cache, and gain nothing
_SMALLEST_SHARED = 1 << 21  # weights; with fewer, looking for equal rows costs what it saves
_TYPICAL_ROWS, _MANY_ROWS = 64, 256
# oneDNN compiles a kernel for each shape, which a thinner or a smaller product does not repay.
_NARROWEST, _FEWEST_PRODUCTS = 256, 1 << 25
_ALIGNMENT = 128  # elements; the fastest kernels want their operands to start at such a multiple

_Calls = list[tuple[Tensor, Tensor]]  # each call's input, and the gradient of its output
_held: ContextVar[dict[Hashable, "_HeldWeights"] | None] = ContextVar("held", default=None)
_casts: ContextVar[dict[Hashable, Tensor] | None] = ContextVar("casts", default=None)


class FastLinear(Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] to [rows, out]."""
        return fused((self,), input)


class FastWordScores(WordScores, FastLinear):
    pass


def fused(layers: tuple[nn.Linear, ...], rows: Tensor) -> Tensor:
    """The layers' outputs side by side. All of them have a bias, or none."""
    held = None if torch.compiler.is_compiling() else _held.get()
    if held is None:
        weight, bias = _weights(layers)
        if _for_onednn(rows, weight):
            return _HeldWeights(weight, bias).apply(rows)
        return _linear(cast_like(rows, weight), weight, bias)
    key = layers, torch.is_grad_enabled(), working_dtype(rows)
    if key not in held:
        held[key] = _HeldWeights(*_weights(layers))
    return held[key].apply(rows)


@contextmanager
def repeated_calls() -> Iterator[None]:
    """No weight may change inside."""
    if torch.compiler.is_compiling() or _held.get() is not None:
        yield
    else:
        with _setting(_held, {}):
            yield


@contextmanager
def one_cast(model: nn.Module) -> Iterator[None]:
    """Under autocast on an accelerator, cast the weights of every layer together, and so their
    gradients too. No weight may change inside."""
    layers = [module for module in model.modules() if isinstance(module, FastLinear)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    casts: dict[Hashable, Tensor] = {}
    if weights and launch_bound(weights[0].device):
        dtype = working_dtype(weights[0])
        if dtype != weights[0].dtype:
            casts.update(zip(weights, _CastTogether.apply(dtype, *weights), strict=True))
    with _setting(_casts, casts):
        yield


def cast_like(rows: Tensor, other: Tensor) -> Tensor:
    """`rows` in the half precision of `other`, if it has one. In training, inside `one_cast`, the
    layers that read the same rows share that cast."""
    if other.dtype.itemsize >= rows.dtype.itemsize:
        return rows
    casts = None if torch.compiler.is_compiling() else _casts.get()
    if not (casts and rows.requires_grad and torch.is_grad_enabled()):
        return rows.to(other.dtype)
    key = rows, rows.grad_fn, other.dtype  # A change in place gives them a new `grad_fn`.
    if key not in casts:
        casts[key] = rows.to(other.dtype)
    return casts[key]


def working_dtype(factor: Tensor) -> torch.dtype:
    """The precision in which a product with `factor` is computed."""
    device = factor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else factor.dtype


def cat_each(groups: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """`torch.cat(group).to(dtype)` for each group of like tensors, in two launches for them all."""
    sizes = [len(group) * group[0].numel() for group in groups]
    order = sorted(range(len(groups)), key=lambda n: -math.gcd(sizes[n], _ALIGNMENT))
    flat = torch.cat([tensor.flatten() for n in order for tensor in groups[n]]).to(dtype)
    pieces = dict(zip(order, flat.split([sizes[n] for n in order]), strict=True))
    return [pieces[n].view(-1, *group[0].shape[1:]) for n, group in enumerate(groups)]


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _weights(layers: tuple[nn.Linear, ...]) -> tuple[Tensor, Tensor | None]:
    def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat([*map(_cast, parts)], dim) if len(parts) > 1 else _cast(parts[0])

    biases = [layer.bias for layer in layers if layer.bias is not None]
    return joined([layer.weight for layer in layers], -2), joined(biases, -1) if biases else None


def _cast(weight: Tensor) -> Tensor:
    """What `one_cast` made of it, if that still serves."""
    casts = None if torch.compiler.is_compiling() else _casts.get()
    if not casts or (cast := casts.get(weight)) is None or cast.dtype != working_dtype(weight):
        return weight
    return weight if torch.is_grad_enabled() and not cast.requires_grad else cast


def _onednn_takes(weight: Tensor) -> bool:
    plain = not torch.compiler.is_compiling() and weight.is_cpu and weight.ndim == 2
    return plain and working_dtype(weight) == torch.float32 and torch_private.has_onednn()


def _for_onednn(rows: Tensor, weight: Tensor) -> bool:
    if not _onednn_takes(weight) or min(weight.shape) < _NARROWEST:
        return False
    count = rows.shape[:-1].numel()
    wins = count < _MANY_ROWS or torch_private.plain_products_are_slow()
    return wins and count * weight.numel() >= _FEWEST_PRODUCTS


def _in_backward(rows: Tensor, weight: Tensor) -> Tensor:
    """[..., in] and [out, in] to [..., out]. Unlike `_linear`, it pads nothing."""
    if _for_onednn(rows, weight):
        return _by_onednn(rows, weight, None)
    return functional.linear(rows, weight)


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Autograd does not follow it."""
    # On a slice of a matrix, oneDNN falls back to a kernel that is a thousand times slower.
    whole = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch_private.linear(rows, whole, bias)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    stacked = weight.ndim == 3  # Each of a stacked layer's members has its share of the rows.
    rows = rows.unflatten(0, (len(weight), -1)) if stacked else rows
    padded = _at_a_usual_count(rows)
    if not stacked:
        product = functional.linear(padded, weight, bias)
    elif bias is None:
        product = padded @ weight.mT
    else:
        product = torch.baddbmm(bias[:, None], padded, weight.mT)
    if padded is not rows:
        product = product[..., : rows.shape[-2], :]
    return product.flatten(0, 1) if stacked else product


def _at_a_usual_count(rows: Tensor) -> Tensor:
    """[..., rows, width], with up to an eighth more rows, of zeros.

    For bfloat16 a CPU compiles a kernel for each new shape, which takes longer than the product.
    """
    if torch.compiler.is_compiling() or not rows.is_cpu or working_dtype(rows) != torch.bfloat16:
        return rows
    count = rows.shape[-2] if rows.ndim > 1 else 1
    more = -count % (1 << max(0, count.bit_length() - 4))
    return functional.pad(rows.bfloat16(), (0, 0, 0, more)) if more else rows


class _CastTogether(torch.autograd.Function):
    """Left to autograd, each view in `cat_each` would be a node, which costs what a launch does."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = weights[0].dtype
        ctx.set_materialize_grads(False)  # An unused layer gets no gradient, as without the cast.
        return tuple(cat_each([[weight] for weight in weights], dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        widened = iter(cat_each([[part] for part in gradients if part is not None], ctx.dtype))
        return None, *(None if part is None else next(widened) for part in gradients)


class _HeldWeights:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        dtype = working_dtype(weight)
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self.calls: _Calls = []
        if torch.is_grad_enabled():
            self._anchor = _WeightGradient.apply(weight, bias, self.calls)
        self.weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._packable = _onednn_takes(weight) and weight.numel() >= _SMALLEST_PACKED
        self._used = False

    def apply(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.weight.dtype)
        if torch.is_grad_enabled():
            return _OneCall.apply(rows, self._anchor, self)
        return self.multiply(rows)

    def multiply(self, rows: Tensor) -> Tensor:
        if self._packable and self.weight.numel() >= _SMALLEST_SHARED and (found := _repeats(rows)):
            distinct, which = found
            return self._product(distinct).index_select(0, which)
        return self._product(rows)

    def _product(self, rows: Tensor) -> Tensor:
        again, self._used = self._used, True  # For one product, packing costs what it saves.
        pays = len(rows) < _MANY_ROWS or torch_private.packing_pays_on_many_rows()
        if self._packable and again and pays:
            return torch_private.linear(rows, self._packed, self._bias)
        if _for_onednn(rows, self.weight):
            return _by_onednn(rows, self.weight, self._bias)
        return _linear(rows, self.weight, self._bias)

    @functools.cached_property
    def _packed(self) -> Tensor:
        return torch_private.pack_linear(self.weight, _TYPICAL_ROWS)


def _repeats(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """The distinct rows, and which of them each row is; None if there is nothing to save.

    Hypotheses of one parent have the same state, and many have the same last token.
    """
    if rows.ndim != 2:
        return None
    _, first, inverse = np.unique(rows.sum(1).numpy(), return_index=True, return_inverse=True)
    if len(first) == len(rows):
        return None
    distinct, which = rows.index_select(0, torch.from_numpy(first)), torch.from_numpy(inverse)
    return (distinct, which) if torch.equal(distinct.index_select(0, which), rows) else None


class _WeightGradient(torch.autograd.Function):
    """Its empty output is an input of every call, so its backward pass follows all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, calls: _Calls) -> Tensor:
        ctx.calls = calls
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        several = len(ctx.calls) > 1
        rows, gradient = map(torch.cat, zip(*ctx.calls, strict=True)) if several else ctx.calls[0]
        ctx.calls.clear()
        rows, gradient = _at_a_usual_count(rows), _at_a_usual_count(gradient)
        of_bias = gradient.sum(0) if ctx.needs_input_grad[1] else None
        return _in_backward(gradient.T, rows.T), of_bias, None


class _OneCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, held: _HeldWeights) -> Tensor:
        ctx.save_for_backward(rows, held.weight)
        ctx.calls = held.calls
        return held.multiply(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        rows, weight = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            ctx.calls.append((rows.reshape(-1, weight.shape[1]), gradient.reshape(-1, len(weight))))
        return _in_backward(gradient, weight.T) if ctx.needs_input_grad[0] else None, None, None
