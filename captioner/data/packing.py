"""Ragged data without padding.

Regions, tokens and hypotheses come in groups of unequal size. They are held as packed rows, so
that linear layers, which are nearly all of the work, see no padding. Only attention needs them
in a rectangle, and a `Packing` converts between the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Where each packed row sits in a [groups, slots] rectangle."""

    index: Tensor  # [rows], into the flattened rectangle
    groups: int
    slots: int
    dense: bool = False  # every slot is filled, in order: packing is then only a reshape

    @classmethod
    def of_counts(cls, counts: Sequence[int], device: torch.device | None = None) -> "Packing":
        slots = max(counts)
        index = np.flatnonzero(np.arange(slots) < np.asarray(counts)[:, None])
        dense = len(index) == len(counts) * slots
        return cls(torch.from_numpy(index).to(device, non_blocking=True), len(counts), slots, dense)

    @classmethod
    def full(cls, groups: int, slots: int, device: torch.device) -> "Packing":
        """With a row in every slot. It takes no copy from the host."""
        return cls(torch.arange(groups * slots, device=device), groups, slots, dense=True)

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def group(self) -> Tensor:
        """[rows]: each row's group."""
        return self.index // self.slots

    @cached_property
    def slot(self) -> Tensor:
        """[rows]: each row's place in its group."""
        return self.index % self.slots

    @cached_property
    def mask(self) -> Tensor:
        """[groups, slots]: True where there is a row."""
        return self.pad(torch.ones_like(self.index, dtype=torch.bool))

    def pad(self, rows: Tensor, fill: float = 0) -> Tensor:
        """[rows, ...] to [groups, slots, ...]."""
        if not self.dense:
            empty = rows.new_full((self.groups * self.slots, *rows.shape[1:]), fill)
            rows = empty.index_copy_(0, self.index, rows)
        return rows.unflatten(0, (self.groups, self.slots))

    def pack(self, rectangle: Tensor) -> Tensor:
        """[groups, slots, ...] to [rows, ...]."""
        rows = rectangle.flatten(0, 1)
        return rows if self.dense else rows.index_select(0, self.index)

    def to(self, device: torch.device) -> "Packing":
        index = self.index.to(device, non_blocking=True)
        return Packing(index, self.groups, self.slots, self.dense)


@dataclass(frozen=True)
class Vectors:
    """Each image's regions or grid cells."""

    rows: Tensor  # [total, width]
    packing: Packing  # by image

    def with_rows(self, rows: Tensor) -> Self:
        return replace(self, rows=rows)

    def padded(self) -> Tensor:
        """[images, most rows, width], with zeros for padding."""
        return self.packing.pad(self.rows)

    def mean(self) -> Tensor:
        """[images, width]."""
        return self.padded().sum(1) / self.packing.mask.sum(1, keepdim=True)
