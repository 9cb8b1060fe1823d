"""What training reports: to the run's log, to TensorBoard if installed, and to callbacks."""

import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from captioner.runs import Run
from captioner.runs.folder import LOG_NAME
from extract.base.files import atomic_write, naming_errors

EventKind = Literal["start", "train", "val"]


@dataclass(frozen=True)
class TrainingEvent:
    """A stage starts or resumes, some steps are logged, or the model has been validated."""

    kind: EventKind
    run: Path
    stage: str
    step: int  # within the stage; after a kill, those since the last save come again
    epoch: float
    settings: Mapping[str, Any]  # the run's, by dotted key
    values: Mapping[str, float] = field(default_factory=dict)  # as in log.jsonl
    captions: Mapping[str, str] = field(default_factory=dict)  # of a few validation images


Callback = Callable[[TrainingEvent], object]


@contextmanager
def open_log(run: Run, stage: str, step: int, validated: int) -> Iterator[list[Callback]]:
    """The run's own callbacks. They forget what was logged after the state that is resumed."""
    last = {"train": step, "val": validated}
    kept = [e for e in run.log() if e["stage"] != stage or e["step"] <= last[e["kind"]]]
    with atomic_write(run.path / LOG_NAME) as file:
        file.write("".join(json.dumps(entry) + "\n" for entry in kept).encode())
    if not importlib.util.find_spec("tensorboard"):
        yield [_append]
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(run.path / "tensorboard" / stage, purge_step=step + 1) as board:
        yield [_append, partial(_show, board)]


def _append(event: TrainingEvent) -> None:
    if event.kind == "start":
        return
    entry = {"stage": event.stage, "kind": event.kind, "step": event.step}
    line = json.dumps({**entry, "epoch": round(event.epoch, 4), **event.values})
    path = event.run / LOG_NAME
    with naming_errors(path, path), path.open("a") as file:
        file.write(line + "\n")


def _show(board: Any, event: TrainingEvent) -> None:
    for name, value in event.values.items():
        board.add_scalar(f"{event.kind}/{name}", value, event.step)
    texts = {"settings": event.settings if event.kind == "start" else {}}
    for tag, items in (texts | {"captions": event.captions}).items():
        # Indented, it is shown as it is, and not as Markdown.
        if lines := [f"    {' '.join(f'{key}: {value}'.split())}" for key, value in items.items()]:
            board.add_text(tag, "\n".join(lines), event.step)
