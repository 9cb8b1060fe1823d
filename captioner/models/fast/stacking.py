"""Modules of one structure and different weights, run in one batch."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.models.fast.linear import FastLinear, cat_each, working_dtype

_Module = TypeVar("_Module", bound=nn.Module)


@torch.no_grad()
def stacked(modules: Sequence[_Module]) -> _Module:
    """A module for inference that does to the n-th equal share of its rows what `modules[n]` does.

    It has a copy of the weights as they are now. They must all be in `Linear` or `nn.LayerNorm`.
    """
    places: dict[torch.dtype, list[tuple[nn.Module, str, list[Tensor]]]] = {}

    def merge(alike: Sequence[nn.Module]) -> nn.Module:
        first = alike[0]
        merged = _StackedNorm(first.eps) if type(first) is nn.LayerNorm else copy.copy(first)
        merged._parameters = dict.fromkeys(first._parameters)
        merged._modules = {
            name: merge([module.get_submodule(name) for module in alike])
            for name, _ in first.named_children()
        }
        for name, weight in [*first.named_parameters(recurse=False), *first._buffers.items()]:
            if weight is None or not isinstance(merged, FastLinear | _StackedNorm):
                raise TypeError(f"{type(first).__name__}.{name} cannot be stacked")
            dtype = working_dtype(weight) if isinstance(merged, FastLinear) else weight.dtype
            places.setdefault(dtype, []).append((merged, name, [getattr(m, name) for m in alike]))
            del merged._parameters[name]
        return merged

    result = merge(modules)
    for dtype, found in places.items():
        stacks = cat_each([group for _, _, group in found], dtype)
        for (module, name, _), stack in zip(found, stacks, strict=True):
            setattr(module, name, stack.unflatten(0, (len(modules), -1)))
    return result  # type: ignore[return-value]


class _StackedNorm(nn.Module):
    weight: Tensor  # [modules, width]
    bias: Tensor

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, rows: Tensor) -> Tensor:
        normed = functional.layer_norm(rows, rows.shape[-1:], eps=self.eps)
        shares = normed.unflatten(0, (len(self.weight), -1))
        return torch.addcmul(self.bias[:, None], shares, self.weight[:, None]).flatten(0, 1)
