"""A run as far as its first steps: whether it can start, and how long it would take."""

from contextlib import suppress
from copy import deepcopy
from itertools import islice
from time import perf_counter

import numpy as np
import torch

from captioner.models import CaptionModel
from captioner.training.job import stage_objective
from captioner.training.log import TrainingEvent
from captioner.training.loop import StageLoop
from captioner.training.process_group import join_process_group
from captioner.training.rewards import RewardMix
from captioner.training.schedules import Epochs
from captioner.training.setup.first_weights import first_model
from captioner.training.setup.plan import Plan, open_plan
from captioner.training.setup.request import Request
from captioner.training.validation import validate, validation_metrics

_STEPS, _IMAGES = 7, 50  # that are timed, of training and of validation


class _TimedError(Exception):
    """Ends a stage that has been timed."""


def try_run(request: Request, timed_on: str | None) -> dict[str, tuple[int, float]]:
    """With a device, each stage's epochs and seconds. `request` logs every step, into scratch."""
    with (
        join_process_group(timed_on or "cpu") as group,
        open_plan(request, group, None) as plan,
        torch.random.fork_rng([]),
    ):
        run, data = plan.run, plan.dataset
        validation_metrics(run.settings)
        mix = RewardMix(run, group.device) if run.settings.scst.epochs else None
        model = first_model(run, data, plan.records, request.base, None).to(group.device)
        share = min(1, _IMAGES / len(data.validation))
        data.validation = dict(islice(data.validation.items(), _IMAGES))
        costs = {}
        for name, stage in run.settings.stages.items() if timed_on else ():
            step, validation = _time(plan, name, deepcopy(model), mix)  # It may freeze layers.
            epoch = (
                Epochs(data.corpus, stage).steps * step
                + stage.validations_per_epoch * validation / share
            )
            costs[name] = stage.epochs, stage.epochs * epoch
        return costs


def _time(
    plan: Plan, stage: str, model: CaptionModel, mix: RewardMix | None
) -> tuple[float, float]:
    """The seconds of a step, and of a validation."""
    times = []

    def clock(event: TrainingEvent) -> None:
        times.append(perf_counter())
        if event.step == _STEPS:
            raise _TimedError

    with suppress(_TimedError):
        StageLoop(plan, stage, model, stage_objective(plan, stage, model, mix), [clock]).run()
    began = perf_counter()
    validate(plan, stage, model.eval())
    return float(np.median(np.diff(times))), perf_counter() - began
