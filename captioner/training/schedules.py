"""What each step takes: its examples, its learning rate, and whether it is validated.

All follow from the seed and the step, so resuming needs no saved sampler or scheduler.
"""

import math
from collections.abc import Sequence

import numpy as np

from captioner.recipes.settings import StageSettings
from captioner.training.corpus import Corpus


class Epochs:
    """Each has every image, and for each some groups of sentences and some rehearsed pictures."""

    def __init__(self, corpus: Corpus, stage: StageSettings) -> None:
        self._images, self._batch_size = corpus.image_keys, stage.batch_size
        images, ratio = len(self._images), getattr(stage, "rehearsal", 0)
        self.groups = min(round(stage.text_ratio * images), len(corpus.text_keys))
        whole = math.ceil((1 + ratio) * images / stage.batch_size) * stage.batch_size
        again = min(whole - images, len(corpus.rehearsed)) if ratio else 0  # to fill the last batch
        self._others = (corpus.text_keys, self.groups), ([*corpus.rehearsed], again)
        self.steps = math.ceil((images + self.groups + again) / stage.batch_size)

    def batches(self, seed: Sequence[int], epoch: int) -> list[list[str]]:
        """Each epoch takes up the others where the last one left them."""
        keys = [*self._images]
        for others, count in self._others:
            order = np.random.default_rng(seed).permutation(len(others))
            keys += [others[n] for n in np.roll(order, -epoch * count)[:count]]
        return shuffled_batches(keys, self._batch_size, [*seed, epoch])


def shuffled_batches(keys: list[str], batch_size: int, seed: list[int]) -> list[list[str]]:
    order = [keys[index] for index in np.random.default_rng(seed).permutation(len(keys))]
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def learning_rate(settings: StageSettings, step: int, steps_per_epoch: int, plateaus: int) -> float:
    """The rate of update number `step`, counted from 0."""
    total, warmup = settings.epochs * steps_per_epoch, settings.warmup_steps
    if settings.schedule == "cosine":
        warmup = min(warmup, total // 4)  # so that a small data set gets past it
        factor = (1 + math.cos(math.pi * max(0, step - warmup) / max(1, total - warmup))) / 2
    elif settings.schedule == "noam":
        factor = min(1.0, math.sqrt(warmup / (step + 1)))
    elif settings.schedule == "plateau":
        factor = settings.decay**plateaus
    else:
        factor = settings.decay ** (step // steps_per_epoch // settings.decay_epochs)
    return settings.learning_rate * factor * min(1.0, (step + 1) / max(1, warmup))


def validation_due(settings: StageSettings, step: int, steps_per_epoch: int) -> bool:
    """Whether the update that brought the count to `step` passed a validation point."""
    period = steps_per_epoch * max(1, settings.validation_steps // steps_per_epoch)
    before, now = (n * settings.validations_per_epoch // period for n in (step - 1, step))
    return step > 0 and now > before
