"""What training reports: to the run's log, to TensorBoard if installed, and to callbacks."""

import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from captioner.runs import Run
from captioner.runs.folder import LOG_NAME
from extract.base.files import atomic_write

TENSORBOARD_FOLDER = "tensorboard"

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


class TrainingLog:
    def __init__(
        self, run: Run, stage: str, step: int, validated: int, callbacks: Sequence[Callback] = ()
    ) -> None:
        """Forgets what was logged after the state that the stage resumes from."""
        self._path, self._callbacks = run.path / LOG_NAME, callbacks
        last = {"train": step, "val": validated}
        kept = [e for e in run.log() if e["stage"] != stage or e["step"] <= last[e["kind"]]]
        with atomic_write(self._path) as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in kept).encode())
        self._board: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(run.path / TENSORBOARD_FOLDER / stage, purge_step=step + 1)

    def write(self, event: TrainingEvent) -> None:
        entry = {"stage": event.stage, "kind": event.kind, "step": event.step}
        if event.values:
            line = json.dumps({**entry, "epoch": round(event.epoch, 4), **event.values})
            try:
                with self._path.open("a") as file:
                    file.write(line + "\n")
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from error
        if self._board:
            self._show(event)
        for callback in self._callbacks:
            callback(event)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _show(self, event: TrainingEvent) -> None:
        for name, value in event.values.items():
            self._board.add_scalar(f"{event.kind}/{name}", value, event.step)
        texts = {"settings": event.settings if event.kind == "start" else {}}
        for tag, items in (texts | {"captions": event.captions}).items():
            # Indented, it is shown as it is, and not as Markdown.
            lines = [f"    {' '.join(f'{key}: {value}'.split())}" for key, value in items.items()]
            if lines:
                self._board.add_text(tag, "\n".join(lines), event.step)
