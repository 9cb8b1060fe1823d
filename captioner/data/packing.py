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

from captioner.text.vocabulary import Direction, SpecialIds, TokenIds, oriented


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
        return replace(self, index=self.index.to(device, non_blocking=True))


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


@dataclass(frozen=True)
class Sentences:
    """Any number of sentences for each image, as packed tokens: by image, sentence, position."""

    inputs: Tensor  # [tokens]: the start token, then the sentence's
    targets: Tensor  # [tokens]: the sentence's, then the end token
    lengths: list[int]  # tokens in each sentence
    tokens_by_sentence: Packing
    tokens_by_image: Packing
    sentences_by_image: Packing

    @classmethod
    def of(
        cls,
        by_image: Sequence[Sequence[TokenIds]],
        special: SpecialIds,
        direction: Direction = "forward",
        device: torch.device | None = None,
        limit: int | None = None,
    ) -> "Sentences":
        """The ids are given in reading order. A sentence keeps at most `limit` tokens."""
        sentences = [
            [(*oriented(ids, direction), special.end)[:limit] for ids in image]
            for image in by_image
        ]
        flat = [tokens for image in sentences for tokens in image]
        both = torch.tensor(
            [
                [token for tokens in flat for token in (special.start, *tokens[:-1])],
                [token for tokens in flat for token in tokens],
            ]
        )
        inputs, targets = both.to(device, non_blocking=True)
        lengths = [len(tokens) for tokens in flat]
        per_image = [sum(map(len, image)) for image in sentences]
        return cls(
            inputs=inputs,
            targets=targets,
            lengths=lengths,
            tokens_by_sentence=Packing.of_counts(lengths, device),
            tokens_by_image=Packing.of_counts(per_image, device),
            sentences_by_image=Packing.of_counts([len(image) for image in by_image], device),
        )

    @property
    def positions(self) -> Tensor:
        """[tokens], from 0 in each sentence."""
        return self.tokens_by_sentence.slot

    def sum_by_sentence(self, values: Tensor) -> Tensor:
        """[tokens] to [sentences]."""
        return self.tokens_by_sentence.pad(values).sum(1)
