"""Whole sentences, laid out for teacher forcing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from captioner.data.packing import Packing
from captioner.text.directions import Direction, TokenIds, oriented
from captioner.text.vocabulary import SpecialIds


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
