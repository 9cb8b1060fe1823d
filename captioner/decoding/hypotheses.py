"""Finished sentences."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from captioner.text.directions import Direction, TokenIds, oriented


@dataclass(frozen=True)
class Hypothesis:
    ids: TokenIds  # in reading order
    logprob: float  # under the decoder that wrote it, end token included
    direction: Direction
    score: float | None = field(default=None, compare=False)  # by which it was ranked

    @property
    def length(self) -> int:
        """In tokens, with the end token."""
        return len(self.ids) + 1


def collect(tokens: Any, logprobs: Any, direction: Direction, end: int) -> list[list[Hypothesis]]:
    """Each image's hypotheses, from tensors or arrays: [images, k, steps] and [images, k]."""
    return [
        [
            Hypothesis(oriented(tuple(row[: row.index(end)]), direction), logprob, direction)
            for row, logprob in zip(rows, scores, strict=True)
            if logprob > -math.inf
        ]
        for rows, scores in zip(tokens.tolist(), logprobs.tolist(), strict=True)
    ]


def in_reading_order(by_token: np.ndarray, direction: Direction) -> np.ndarray:
    """[tokens, ...] as a decoder wrote them. The end token stays last."""
    return by_token if direction == "forward" else np.concatenate([by_token[-2::-1], by_token[-1:]])
