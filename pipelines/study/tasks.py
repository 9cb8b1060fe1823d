"""The two kinds of work in a study. Each ends by writing one file, and is then never done again."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from captioner.metrics import Scores
from captioner.metrics.results import write_results
from extract.base.errors import CaptionerError
from extract.base.files import atomic_write

VERSION = 1

_LOGGERS = ("captioner", "extract")


@dataclass(frozen=True)
class Task:
    name: str
    result: Path
    options: dict[str, Any]  # of `train` or of `evaluate`

    def __call__(self, device: str) -> list[str]:
        """Do it, and give its warnings. All that it says is kept beside its result."""
        self.result.parent.mkdir(parents=True, exist_ok=True)
        with _logged(self.result.with_suffix(".log")) as warnings:
            self._write(self._work(device))
        return warnings

    def saved(self) -> dict[str, Any] | None:
        if not self.result.exists():
            return None
        try:
            saved = json.loads(self.result.read_bytes())
            if saved["version"] > VERSION:
                raise CaptionerError(f"{self.result}: is from a later release; upgrade")
        except (ValueError, KeyError, TypeError) as error:
            raise CaptionerError(f"{self.result}: damaged ({error!r}); remove it") from error
        return saved

    def _write(self, values: dict[str, Any]) -> None:
        with atomic_write(self.result) as file:
            file.write(json.dumps({"version": VERSION, **values}).encode())

    def _work(self, device: str) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class Training(Task):
    recipe: dict[str, Any]  # all that decides the run, with no path in it

    def finished(self) -> bool:
        """Raises if its run was begun with another recipe."""
        saved, run = self.saved(), self.options["out"]
        if not (saved and any(run.glob("*.safetensors"))):
            return False
        was, now = saved["recipe"], json.loads(json.dumps(self.recipe))
        if changed := [key for key in was | now if was.get(key) != now.get(key)]:
            raise CaptionerError(
                f"{run}: was started with another {changed[0]}; give the row a new name, "
                "or remove that run"
            )
        return saved["finished"]

    def _work(self, device: str) -> dict[str, Any]:
        from captioner.training import train

        self._write({"recipe": self.recipe, "finished": False})
        train(**self.options, device=device)
        return {"recipe": self.recipe, "finished": True}


@dataclass(frozen=True)
class Scoring(Task):
    """Its file is named after the weights, the captions and the settings, so it is never stale."""

    def scores(self) -> Scores | None:
        if not (saved := self.saved()):
            return None
        statistics = {name: np.array(rows) for name, rows in saved["statistics"].items()}
        return Scores(saved["overall"], dict(saved["per_image"]), {}, statistics, saved["record"])

    def _work(self, device: str) -> dict[str, Any]:
        from captioner.evaluation.evaluator import evaluate

        done = evaluate(**self.options, device=device)
        if failures := done.scores.failures:
            raise CaptionerError("; ".join(failures.values()))
        if "CIDEr" not in done.scores.overall:
            raise CaptionerError(f"the {self.options['split']} split has no references")
        write_results(self.result.with_suffix(".captions.json"), done.captions)
        return {
            "overall": done.scores.overall,
            "record": done.record,
            "per_image": [*done.scores.per_image.items()],
            "statistics": {name: rows.tolist() for name, rows in done.scores.statistics.items()},
        }


@contextmanager
def _logged(path: Path) -> Iterator[list[str]]:
    warnings: list[str] = []

    class Keeper(logging.FileHandler):
        def emit(self, record: logging.LogRecord) -> None:
            super().emit(record)
            if record.levelno >= logging.WARNING:
                warnings.append(record.getMessage())

    keeper, loggers = Keeper(path, encoding="utf-8"), [*map(logging.getLogger, _LOGGERS)]
    before = [(logger.level, logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [keeper], False
    try:
        yield warnings
    finally:
        keeper.close()
        for logger, (level, handlers, propagate) in zip(loggers, before, strict=True):
            logger.setLevel(level)
            logger.handlers, logger.propagate = handlers, propagate
