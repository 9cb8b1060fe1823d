"""The two kinds of work in a study. Each ends by writing one file, and is then never done again."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from captioner.metrics.contract import Scores
from captioner.metrics.results import write_results
from captioner.runs.folder import locate_run
from captioner.runs.tensors import read_note
from captioner.stages import STAGES
from captioner.training.job import train
from extract.base.errors import CaptionerError
from extract.base.files import naming_errors
from extract.base.formats import Format, Json
from extract.base.paths import PathLike
from extract.base.progress import logging_to
from pipelines.scoring.evaluation import evaluate

# Version 1's recipe held only the plan's entry and its files of text.
_TRAINING = Format("captioner-study-training", [lambda saved: saved | {"weights": {}}])
_SCORES = Format("captioner-study-scores", remedy="remove it")


@dataclass(frozen=True)
class Task:
    name: str
    result: Path
    options: Json  # of `train` or of `evaluate`
    times: dict[Path, int]  # of the files that it reads, when the study began

    def __call__(self, device: str) -> list[str]:
        """Do it, and give its warnings. All that it says is kept beside its result."""
        for path, time in self.times.items():
            if path.stat().st_mtime_ns != time:
                raise CaptionerError(f"{path}: has changed since the study began; run it again")
        self.result.parent.mkdir(parents=True, exist_ok=True)
        log, warnings = self.result.with_suffix(".log"), []

        def keep(record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                warnings.append(record.getMessage())
            with naming_errors(log, log), log.open("ab") as file:
                file.write(f"{record.getMessage()}\n".encode(errors="replace"))

        with logging_to(keep, propagate=False):
            self._work(device)
        return warnings

    def _work(self, device: str) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Training(Task):
    contents: Json  # of its row

    @property
    def recipe(self) -> Json:
        """All that decides the run."""
        init = self.options["init"]
        return self.contents | {"starting point": init and checksums(init)}

    @property
    def run(self) -> Path:
        return self.options["out"]

    def finished(self) -> bool:
        return any(self.run.glob("*.safetensors")) and self.saved()["finished"]

    def saved(self) -> Json:
        if not self.result.exists():
            return {"recipe": {}, "finished": False, "weights": {}}
        try:
            saved = json.loads(self.result.read_bytes())  # Version 1 does not name its format.
            saved = _TRAINING.upgraded(saved, saved["version"], self.result)
            return {key: saved[key] for key in ("recipe", "finished", "weights")}
        except (ValueError, LookupError, TypeError) as error:
            raise CaptionerError(f"{self.result}: damaged ({error!r}); remove it") from error

    def save(self, *, finished: bool) -> None:
        self.result.parent.mkdir(parents=True, exist_ok=True)
        weights = checksums(self.run) if finished else {}
        fields = {"recipe": self.recipe, "finished": finished, "weights": weights}
        _TRAINING.write(self.result, fields)

    def _work(self, device: str) -> None:
        self.save(finished=False)
        train(**self.options, device=device)
        self.save(finished=True)


@dataclass(frozen=True)
class Scoring(Task):
    """Its file is named after all that decides the scores, so it is never stale."""

    def scores(self) -> Scores:
        """Only CIDEr-D is tested. The summary has the other scores, and the whole record."""
        with _SCORES.reading(self.result) as saved:
            summary = saved["overall"] | saved["record"]
            return Scores({"CIDEr": summary["CIDEr"]}, dict(saved["per_image"]), summary=summary)

    def _work(self, device: str) -> None:
        done = evaluate(**self.options, device=device)
        if failures := done.scores.failures:
            raise CaptionerError("; ".join(failures.values()))
        if "CIDEr" not in done.scores.overall:
            raise CaptionerError(f"the {self.options['split']} split has no references")
        write_results(self.result.with_suffix(".captions.json"), done.captions)
        per_image = [*done.scores.per_image.items()]
        fields = {"overall": done.scores.overall, "record": done.record, "per_image": per_image}
        _SCORES.write(self.result, fields, indent=None)


def checksums(run: PathLike) -> Json:
    """Of each stage's weights."""
    paths = {stage: locate_run(run) / f"{stage}.safetensors" for stage in STAGES}
    return {stage: read_note(path)["crc"] for stage, path in paths.items() if path.exists()}
