"""The kinds of work in a study. Each ends by writing one file, and is then never done again."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from captioner.data.caption_files import CaptionFile
from captioner.evaluation import likelihood
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.leakage import UNKNOWN_MAKER
from captioner.metrics.contract import Scores
from captioner.metrics.results import ScoredResults, score_results, write_results
from captioner.metrics.scoring import Metrics
from captioner.runs.folder import locate_run
from captioner.runs.tensors import read_note
from captioner.stages import STAGES
from captioner.training.job import train
from extract.base.errors import CaptionerError, examples
from extract.base.files import naming_errors
from extract.base.formats import Format, Json
from extract.base.paths import PathLike
from extract.base.progress import logging_to
from pipelines.scoring.evaluation import open_evaluator
from pipelines.siglip.by_name import build_metrics

# Version 1's recipe held only the plan's entry and its files of text.
_TRAINING = Format("captioner-study-training", [lambda saved: saved | {"weights": {}}])
_SCORES = Format("captioner-study-scores", remedy="remove it")


@dataclass(frozen=True)
class Task:
    name: str
    result: Path
    options: Json  # of `train`, `evaluate` or `score_results`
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

    references: CaptionFile | None  # which a row that the study did not train must caption

    def open(self, device: str) -> Callable[[], ScoredResults]:
        """Make every check that needs no decoding, and give what does the rest."""
        options: Json = self.options | {"metrics": built(self.options["metrics"], device)}
        if self.references:  # A run may know nothing of how the plan's file is divided.
            options["captions"] = self.references
        if "results" in options:
            quickly: Json = options | {"metrics": ["rouge"]}
            self._check_images(score_results(**quickly).captions)
            return partial(_score_file, options)
        evaluator = open_evaluator(**options, device=device)
        self._check_images(image.image_id for image in evaluator.images.values())
        if not isinstance(evaluator, Evaluator):
            return evaluator.evaluate

        def evaluate() -> ScoredResults:
            done = evaluator.evaluate()
            scores, models = done.scores, evaluator.predictor.models
            if likelihood.NAME in self.options["metrics"] and done.references:
                scores |= likelihood.held_out_likelihood(evaluator)
            size = {"parameters": sum(p.numel() for model in models for p in model.parameters())}
            return replace(done, scores=scores, record=scores.summary | done.record | size)

        return evaluate

    def _check_images(self, images: Iterable[object]) -> None:
        if self.references and (apart := {i.image_id for i in self.references.images} ^ {*images}):
            differing = f"{len(apart):,} ({examples(sorted(apart, key=str))})"
            raise CaptionerError(f"its images and those of the plan's split differ in {differing}")

    def _work(self, device: str) -> None:
        done = self.open(device)()
        scores = done.scores
        if scores.failures:
            raise CaptionerError("; ".join(scores.failures.values()))
        if "CIDEr" not in scores.overall:
            raise CaptionerError(f"the {self.options['split']} split has no references")
        write_results(self.result.with_suffix(".captions.json"), done.captions)
        fields: Json = {"overall": scores.overall, "record": done.record}
        fields["per_image"] = [*scores.per_image.items()]
        fields["statistics"] = {name: rows.tolist() for name, rows in scores.statistics.items()}
        _SCORES.write(self.result, fields, indent=None)


def _score_file(options: Json) -> ScoredResults:
    done = score_results(**options)
    return replace(done, record=done.record | {"leakage": UNKNOWN_MAKER})


def built(metrics: Json, device: str) -> Metrics:
    """Those that score captions, from their names and options."""
    return build_metrics({k: v for k, v in metrics.items() if k != likelihood.NAME}, device)


def read_scores(path: Path) -> Scores:
    """What a `Scoring` wrote. The summary has the scores too, and the whole record."""
    with _SCORES.reading(path) as saved:
        statistics = {name: np.array(rows) for name, rows in saved["statistics"].items()}
        summary = saved["overall"] | saved["record"]
        return Scores(saved["overall"], dict(saved["per_image"]), {}, statistics, summary)


def checksums(run: PathLike) -> Json:
    """Of each stage's weights."""
    paths = {stage: locate_run(run) / f"{stage}.safetensors" for stage in STAGES}
    return {stage: read_note(path)["crc"] for stage, path in paths.items() if path.exists()}
