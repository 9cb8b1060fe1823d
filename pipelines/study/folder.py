"""A study's folder: what each row has there already, and what it needs next."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from captioner.metrics.contract import Scores
from captioner.runs import RunFolder
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from pipelines.study.contents import UNKNOWN, Contents, digest_of
from pipelines.study.plan import Plan, Row
from pipelines.study.tasks import Scoring, Task, Training, checksums

_REMEDY = "give the row a new name, name another --out, or move the row's runs away"


class RowResult(NamedTuple):
    chosen: Json  # of its `choices`
    tried: list[float]  # each choice's validation CIDEr-D, averaged over the seeds
    seeds: dict[str, list[Scores]]  # by split, as chosen; none until they are all there
    minutes: float  # of training for one seed, with the runs that it started from


class StudyFolder:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.path, self._contents = plan, path.absolute(), Contents(plan)

    def run_path(self, row: Row, seed: int) -> Path:
        return self.path / "runs" / row.name / f"seed{seed}"

    def check(self) -> None:
        """Refuse any run that was made from something else than the plan names now."""
        for row in self.plan.rows.values():
            for seed in () if row.runs else row.seeds:
                if any(self.run_path(row, seed).glob("*.safetensors")):
                    self._check(row, self._training(row, seed))

    def ready(self, row: Row, test: bool) -> Iterator[Task]:
        """What can be done for the row now. Nothing, once it is complete."""
        waiting = [[task for task in chain if not task.finished()] for chain in self._chains(row)]
        if any(waiting):
            return (chain[0] for chain in waiting if chain)
        tasks = [task for choice in row.choices for task in self._scorings(row, "val", choice)]
        if test and (result := self.result(row)):
            tasks += self._scorings(row, "test", result.chosen)
        return (task for task in tasks if not task.result.exists())

    def result(self, row: Row) -> RowResult | None:
        """None until it has been validated."""
        if not all(self.run_path(t, seed).exists() for t in row.trainers for seed in row.seeds):
            return None  # and the inputs that only this row reads need not be at hand
        runs = {task.run: task.finished() for chain in self._chains(row) for task in chain}
        if not all(runs.values()):
            return None
        by_choice = [self._scores(row, "val", choice) for choice in row.choices]
        if not all(by_choice):
            return None
        tried = [fmean(scores.overall["CIDEr"] for scores in seeds) for seeds in by_choice]
        best = tried.index(max(tried))
        seeds = {"val": by_choice[best], "test": self._scores(row, "test", row.choices[best])}
        minutes = sum(map(_minutes, runs)) / len(seeds["val"])
        return RowResult(row.choices[best], tried, seeds, minutes)

    def _check(self, row: Row, task: Training) -> None:
        run, saved, now = RunFolder(task.run), task.saved(), task.recipe
        was = saved["recipe"]
        if partly := set(_deciding(now, run)) - was.keys():
            entry = self._contents.entry(row)  # With no record at all, `train` compares it.
            assumed = {key: value for key, value in now.items() if key not in entry}
            was = assumed | self._contents.shown_by(run, row) | (was or entry)
        for key in _deciding(now | was, run):
            if digest_of(was.get(key)) != digest_of(now.get(key)):
                verb = "may have been" if was.get(key) == UNKNOWN else "was"
                raise CaptionerError(f"{task.run}: {verb} started with another {key}; {_REMEDY}")
        if saved["weights"] not in ({}, checksums(task.run)):
            raise CaptionerError(f"{task.run}: has other weights than the study gave it; {_REMEDY}")
        if partly:
            task.save(finished=saved["finished"])

    def _chains(self, row: Row) -> list[list[Training]]:
        """For each run that the row scores, those that it starts from, and then itself."""
        return [[self._training(r, n) for r in t.lineage] for t in row.trainers for n in row.seeds]

    def _training(self, row: Row, seed: int) -> Training:
        init = self.run_path(row.base, seed) if row.base else row.init
        options: Json = {"model": row.model, "size": row.size, "init": init}
        options["settings"] = row.settings | {"seed": seed}
        return Training(
            f"{row.name}, seed {seed}: training",
            self.path / "scores" / row.name / f"training-seed{seed}.json",
            options | self.plan.inputs_of(row) | {"out": self.run_path(row, seed)},
            self._contents.times([row]),
            self._contents.of(row),
        )

    def _scorings(self, row: Row, split: str, choice: Json) -> Iterator[Scoring]:
        trainers, metrics = row.trainers, self.plan.metrics_of(split)
        settings = {k: v for k, v in row.settings.items() if k.startswith("decode.")} | choice
        files = {name: path for t in trainers for name, path in self.plan.inputs_of(t).items()}
        options: Json = {name: files.get(name) for name in ("features", "captions", "relations")}
        options |= {"split": split, "stage": row.stage, "metrics": metrics, "settings": settings}
        options["model_file"] = [t.model for t in trainers if t.model and t.model.endswith(".py")]
        said = "".join(f", {key}={value}" for key, value in choice.items())
        groups = {f"seed {seed}": [seed] for seed in row.seeds}
        for label, seeds in {"all seeds": row.seeds}.items() if row.all_seeds else groups.items():
            runs = {self.run_path(trainer, seed): trainer for trainer in trainers for seed in seeds}
            made = [self._identity(RunFolder(run), its, row.stage) for run, its in runs.items()]
            name = f"{split}-{label.replace(' ', '')}-{digest_of([made, settings, metrics])}.json"
            yield Scoring(
                f"{row.name}, {label}{said}: {split}",
                self.path / "scores" / row.name / name,
                options | {"run": [*runs]},
                self._contents.times(trainers),
            )

    def _identity(self, run: RunFolder, row: Row, stage: str | None) -> list[object]:
        """What made it, its weights, any decoding that a sweep saved, and its test images."""
        recipe = self._contents.of(row)
        made = {key: recipe.get(key) for key in _deciding(recipe, run)}
        test = [self._contents.view(view, test=True) for view in run.stored.views]
        return [made, checksums(run.path)[run.choose_stage(stage)], run.stored.tuned, test]

    def _scores(self, row: Row, split: str, choice: Json) -> list[Scores]:
        tasks = [*self._scorings(row, split, choice)]
        return [task.scores() for task in tasks] if all(t.result.exists() for t in tasks) else []


def _deciding(recipe: Json, run: RunFolder) -> list[str]:
    """Its keys, with only those views that the run reads."""
    views = [f"{view} view" for view in run.stored.views]
    return [key for key in recipe if not key.endswith(" view")] + views


def _minutes(run: Path) -> float:
    return sum({entry["stage"]: entry["seconds"] for entry in RunFolder(run).log()}.values()) / 60
