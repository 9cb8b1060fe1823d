"""The order of the examples. The seed alone fixes it, so resuming needs no saved sampler."""

import math
from collections.abc import Sequence

import numpy as np

from captioner.recipes.settings import StageSettings
from captioner.training.corpus import Corpus


class Epochs:
    """Each has every image, and `text_ratio` groups of sentences for each, but none twice."""

    def __init__(self, corpus: Corpus, stage: StageSettings) -> None:
        self._images, self._text = corpus.image_keys, corpus.text_keys
        self._batch_size = stage.batch_size
        self.groups = min(round(stage.text_ratio * len(self._images)), len(self._text))
        self.steps = math.ceil((len(self._images) + self.groups) / stage.batch_size)

    def batches(self, seed: Sequence[int], epoch: int) -> list[list[str]]:
        """Each epoch takes up the text where the last one left it."""
        order = np.random.default_rng(seed).permutation(len(self._text))
        text = [self._text[n] for n in np.roll(order, -epoch * self.groups)[: self.groups]]
        return shuffled_batches(self._images + text, self._batch_size, [*seed, epoch])


def shuffled_batches(keys: list[str], batch_size: int, seed: list[int]) -> list[list[str]]:
    order = [keys[index] for index in np.random.default_rng(seed).permutation(len(keys))]
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
