"""A study's folder: what each row has there already, and what it needs next."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from captioner.data.caption_files import source_digest
from captioner.metrics import Scores
from captioner.runs import RunFolder
from captioner.runs.notes import read_note
from extract.base.errors import SettingsError
from pipelines.study.plan import FOR_ALL, Plan, Row
from pipelines.study.tasks import Scoring, Task, Training


@dataclass(frozen=True)
class RowResult:
    row: Row
    chosen: dict[str, Any]  # of its `choices`
    tried: list[float]  # each choice's validation CIDEr-D, averaged over the seeds
    validation: list[Scores]  # by seed, as chosen
    test: list[Scores]  # by seed; none until they are all there
    minutes: float  # of training for one seed, with the runs that it started from

    @property
    def seeds(self) -> tuple[int, ...]:
        """None for an ensemble of all of them."""
        return () if self.row.all_seeds else self.row.seeds


class StudyFolder:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.path = plan, path.absolute()
        self._digests: dict[str, str] = {}

    def run_path(self, row: str, seed: int) -> Path:
        return self.path / "runs" / row / f"seed{seed}"

    def trainings(self, row: Row) -> list[Training]:
        return [task for chain in self._chains(row) for task in chain]

    def ready(self, row: Row, test: bool) -> Iterator[Task]:
        """What can be done for the row now. Nothing, once it is complete."""
        waiting = [
            [task for task in chain if not task.finished()][:1] for chain in self._chains(row)
        ]
        if any(waiting):
            yield from (task for first in waiting for task in first)
            return
        tasks = [task for choice in row.choices for task in self._scorings(row, "val", choice)]
        if test and (result := self.result(row)):
            tasks += self._scorings(row, "test", result.chosen)
        yield from (task for task in tasks if not task.result.exists())

    def result(self, row: Row) -> RowResult | None:
        """None until it has been validated."""
        if not self._is_trained(row):
            return None
        by_choice = [self._scores(row, "val", choice) for choice in row.choices]
        if not all(by_choice):
            return None
        tried = [fmean(scores.overall["CIDEr"] for scores in seeds) for seeds in by_choice]
        best = tried.index(max(tried))
        runs = {task.options["out"] for task in self.trainings(row)}
        minutes = sum(map(_minutes, runs)) / (1 if row.all_seeds else len(row.seeds))
        test = self._scores(row, "test", row.choices[best])
        return RowResult(row, row.choices[best], tried, by_choice[best], test, minutes)

    def _is_trained(self, row: Row) -> bool:
        trainers = self.plan.trainers(row)
        if not all(self.run_path(t.name, seed).exists() for t in trainers for seed in row.seeds):
            return False  # and the inputs that only this row reads need not be at hand
        return all(task.finished() for task in self.trainings(row))

    def _chains(self, row: Row) -> list[list[Training]]:
        """For each run that the row scores, those that it starts from, and then itself."""
        lineages = [*map(self.plan.lineage, self.plan.trainers(row))]
        return [
            [self._training(step, seed) for step in rows] for rows in lineages for seed in row.seeds
        ]

    def _training(self, row: Row, seed: int) -> Training:
        base = self.plan.base(row)
        files = self._files(*row.reads)
        options: dict[str, Any] = {
            "model": row.model,
            "size": row.size,
            "settings": row.settings | {"seed": seed},
        }
        options["init"] = self.run_path(base.name, seed) if base else row.init
        recipe = {"model": row.model and Path(row.model).name, "size": row.size, **row.settings}
        recipe |= {name: self._digest(name) for name in files if name != "features"}
        recipe["init"] = self._training(base, seed).recipe if base else Path(row.init or "").name
        return Training(
            f"{row.name}, seed {seed}: training",
            self.path / "scores" / row.name / f"training-seed{seed}.json",
            {**files, **options, "out": self.run_path(row.name, seed)},
            recipe,
        )

    def _scorings(self, row: Row, split: str, choice: dict[str, Any]) -> Iterator[Scoring]:
        trainers = self.plan.trainers(row)
        settings = {k: v for k, v in row.settings.items() if k.startswith("decode.")} | choice
        metrics = self.plan.metrics_of(split)
        files = self._files(*{"relations"} & {read for t in trainers for read in t.reads})
        options = {name: path for name, path in files.items() if not name.endswith("_captions")}
        options |= {"split": split, "stage": row.stage, "metrics": metrics, "settings": settings}
        options["model_file"] = [t.model for t in trainers if t.model and t.model.endswith(".py")]
        groups = {f"seed {seed}": [seed] for seed in row.seeds}
        for label, seeds in {"all seeds": row.seeds}.items() if row.all_seeds else groups.items():
            runs = [self.run_path(trainer.name, seed) for trainer in trainers for seed in seeds]
            identity = [[_identity(run, row.stage) for run in runs], settings, metrics]
            digest = hashlib.sha256(json.dumps([identity, self._captions_digest]).encode())
            name = f"{split}-{label.replace(' ', '')}-{digest.hexdigest()[:12]}.json"
            result = self.path / "scores" / row.name / name
            said = "".join(f", {key}={value}" for key, value in choice.items())
            yield Scoring(f"{row.name}, {label}{said}: {split}", result, {**options, "run": runs})

    def _scores(self, row: Row, split: str, choice: dict[str, Any]) -> list[Scores]:
        found = [task.scores() for task in self._scorings(row, split, choice)]
        return [*filter(None, found)] if all(found) else []

    def _files(self, *further: str) -> dict[str, Any]:
        inputs = self.plan.inputs
        for name in ("features", "captions", *further):
            if name not in inputs:
                option = f"--{name} " if name in FOR_ALL else f"--input {name}="
                raise SettingsError(f"{self.plan.path}: needs its {name}; pass {option}PATH")
        return {name: inputs[name].absolute() for name in (*FOR_ALL, *further) if name in inputs}

    def _digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = source_digest(self.plan.inputs[name])
        return self._digests[name]

    @cached_property
    def _captions_digest(self) -> list[str]:
        return [self._digest(name) for name in self._files() if name != "features"]


def _identity(path: Path, stage: str | None) -> Any:
    """The checksum of the weights, and any decoding that a sweep has saved with them."""
    run = RunFolder(path)
    return read_note(run.weights_path(run.choose_stage(stage)))["crc"], run.stored.tuned


def _minutes(run: Path) -> float:
    return sum({entry["stage"]: entry["seconds"] for entry in RunFolder(run).log()}.values()) / 60
