"""The rows, their table, and what they project for a whole training run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu import work
from benchmarks.gpu.work import Timing
from benchmarks.speed.contestant import Setup
from captioner.recipes import TrainSettings
from captioner.stages import STAGES, Stage

COCO_TRAINING, COCO_VALIDATION = 113_287, 5000  # Karpathy's split
HEADER = (
    "| Work | Setting | Timed | ms each | Images a second | Peak MB | Warm-up s | Notes |\n"
    "|---|---|---|---|---|---|---|---|"
)

_MODELS = {"bitmulv": "BiTMulV", "lbpf": "LBPF"}
_STAGES: dict[Stage, str] = {"xe": "Cross-entropy step", "scst": "Self-critical step"}
_VIEWS = {"grid": ("ResNet-101 grid", 1024), "regions": ("Visual Genome regions", 32)}
_CAPTURE, _COMPILE = {"decode.capture": True}, {"runtime.compile": True}


@dataclass(frozen=True)
class Row:
    title: str
    setting: str  # what differs from the defaults
    unit: str
    measure: Callable[[Setup], Timing]

    def line(self, outcome: Timing | str) -> str:
        """Of the table. A string is the cause of a failure."""
        if isinstance(outcome, str):
            cells = [""] * 5 + [f"FAILED: {outcome}"]
        else:
            cells = [
                f"{outcome.units:,} {self.unit}",
                f"{1000 * outcome.seconds_each:,.2f}",
                f"{outcome.images / outcome.seconds:,.1f}" if outcome.images else "",
                f"{outcome.megabytes:,.0f}",
                f"{outcome.warm_up_seconds:.1f}",
                "; ".join(outcome.notes),
            ]
        return f"| {' | '.join([self.title, self.setting, *cells])} |"


def _spelled(changes: Mapping[str, object]) -> str:
    return ", ".join(f"`{key}={str(value).lower()}`" for key, value in changes.items())


def _steps(stage: Stage, model: str, changes: Mapping[str, object], cudnn: bool = False) -> Row:
    measure = partial(work.steps, model=model, stage=stage, changes=changes, cudnn=cudnn)
    setting = "cuDNN attention" if cudnn else _spelled(changes)
    return Row(f"{_STAGES[stage]}, {_MODELS[model]}", setting, "steps", measure)


def _validation(model: str, changes: Mapping[str, object]) -> Row:
    measure = partial(work.validation, model=model, changes=changes)
    return Row(f"Validation, {_MODELS[model]}", _spelled(changes), "images", measure)


def _extraction(view: str, precision: str) -> Row:
    title, images = _VIEWS[view]
    measure = partial(work.extraction, view=view, precision=precision, images=images)
    setting = "" if precision == "float32" else _spelled({"precision": precision})
    return Row(f"`extract`, {title}", setting, "images", measure)


# The defaults come first, so that a run that is cut short has them.
ROWS = {
    **{f"{stage}-{model}": _steps(stage, model, {}) for model in _MODELS for stage in _STAGES},
    **{f"validation-{model}": _validation(model, {}) for model in _MODELS},
    "save-bitmulv": Row("Saving, BiTMulV", "", "save", partial(work.saving, model="bitmulv")),
    **{view: _extraction(view, "float32") for view in _VIEWS},
    **{f"scst-{model}-capture": _steps("scst", model, _CAPTURE) for model in _MODELS},
    "validation-bitmulv-capture": _validation("bitmulv", _CAPTURE),
    **{f"{view}-{p}": _extraction(view, p) for view in _VIEWS for p in ("tf32", "float16")},
    "xe-bitmulv-cudnn": _steps("xe", "bitmulv", {}, cudnn=True),
    "xe-bitmulv-compile": _steps("xe", "bitmulv", _COMPILE),
}
PROJECTED = ("xe-bitmulv", "scst-bitmulv", "validation-bitmulv", "save-bitmulv")


def projected_hours(settings: TrainSettings, seconds: Mapping[str, float]) -> dict[str, float]:
    """By part, on COCO, from the seconds of a step of each stage, an image and a save."""
    stages = {stage: getattr(settings, stage) for stage in STAGES}
    parts: dict[str, float] = {
        stage: chosen.epochs * math.ceil(COCO_TRAINING / chosen.batch_size) * seconds[stage]
        for stage, chosen in stages.items()
    }
    validations = sum(chosen.epochs * chosen.validations_per_epoch for chosen in stages.values())
    timed_saves = sum(parts.values()) / settings.runtime.save_seconds
    parts["validation"] = validations * COCO_VALIDATION * seconds["validation"]
    # A validation saves the state and, at worst, new best weights: a third as much again.
    parts["save"] = (timed_saves + validations * 4 / 3) * seconds["save"]
    return {part: total / 3600 for part, total in parts.items()}


def projections(settings: TrainSettings, timings: Mapping[str, Timing]) -> list[str]:
    """One line for the defaults, and one for the quickest row of each kind, if that differs."""
    if lacking := [name for name in PROJECTED if name not in timings]:
        return [f"No projection for COCO, without {', '.join(lacking)}."]
    quickest = [
        min((n for n in timings if n.startswith(name)), key=lambda n: timings[n].seconds_each)
        for name in PROJECTED
    ]
    lines = []
    for names in dict.fromkeys([PROJECTED, tuple(quickest)]):
        seconds = {name.partition("-")[0]: timings[name].seconds_each for name in names}
        hours = projected_hours(settings, seconds)
        how = ", ".join(name for name in names if name not in PROJECTED) or "the defaults"
        parts = ", ".join(f"{part} {value:.2f}" for part, value in hours.items())
        lines.append(
            f"BiTMulV on COCO, projected from {how}: {sum(hours.values()):.2f} h ({parts})"
        )
    return lines
