"""Learning rates, as functions of the step: resuming needs no scheduler's state."""

import math

from captioner.recipes.settings import StageSettings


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
    per_epoch = settings.validations_per_epoch
    return (
        step > 0 and step * per_epoch // steps_per_epoch > (step - 1) * per_epoch // steps_per_epoch
    )
