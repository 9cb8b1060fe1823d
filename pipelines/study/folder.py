"""A study's folder: what each row has there already, and what it needs next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from captioner.metrics.contract import Scores
from captioner.runs import RunFolder
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from pipelines.captioning.captioner import open_engine
from pipelines.study.contents import UNKNOWN, Contents, digest_of
from pipelines.study.plan import SLOW_METRICS, Plan, Row
from pipelines.study.tasks import Scoring, Task, Training, checksums, read_scores

_REMEDY = "give the row a new name, name another --out, or move the row's runs away"


class RowResult(NamedTuple):
    chosen: Json  # of its `choices`
    tried: list[float]  # each choice's validation CIDEr-D, averaged over the seeds
    seeds: dict[str, list[Scores]]  # by split, as chosen; only those that are complete
    validated: list[Scores]  # those by which it chose
    minutes: float  # of training for one seed, with the runs that it started from


class StudyFolder:
    def __init__(self, plan: Plan, path: Path, test: bool) -> None:
        self.plan, self.path, self.test = plan, path.absolute(), test
        self.contents = Contents(plan)
        self.left_out: list[str] = []  # of the plan's optional rows and metrics
        self._tests = {n: Contents(replace(plan, inputs=its)) for n, its in plan.tests.items()}
        self._read, self._fingerprint = cache(read_scores), cache(_fingerprint)

    @property
    def metrics(self) -> list[str]:
        """Those of the tables."""
        unused = SLOW_METRICS.keys() & (self.left_out if self.test else SLOW_METRICS)
        return [name for name in self.plan.metrics if name not in unused]

    def splits_of(self, row: Row) -> list[str]:
        return self.plan.splits_of(row) if self.test else ["val"] * row.has("val")

    def run_path(self, row: Row, seed: int) -> Path:
        return self.path / "runs" / row.name / f"seed{seed}"

    def check(self, *, saving: bool) -> None:
        """Refuse any run that was made from something else than the plan names now."""
        for row in self.plan.rows.values():
            for seed in row.seeds if row.trains else ():
                if any(self.run_path(row, seed).glob("*.safetensors")):
                    self._check(row, self._training(row, seed), saving)

    def untrained(self, row: Row) -> int:
        """How many of its own runs are not finished."""
        seeds = row.seeds if row.trains else ()
        return sum(not self._training(row, seed).finished() for seed in seeds)

    def ready(self, row: Row) -> Sequence[Task]:
        """What can be done for the row now. Nothing, once it is complete."""
        waiting = [[task for task in tasks if not task.finished()] for tasks in self._chains(row)]
        return [tasks[0] for tasks in waiting if tasks] or self.unscored(row)

    def unscored(self, row: Row) -> list[Scoring]:
        """Once it has trained: validation, and then what that chose, on the tables' splits."""
        if waiting := _unscored(self._trials(row)):
            return waiting
        return _unscored(self._finals(row, self._choose(row)[0]).values())

    def result(self, row: Row) -> RowResult | None:
        """None until it has been validated."""
        made = [self.run_path(*member) for seed in row.seeds for member in row.members(seed)]
        begun = all(map(Path.exists, made or [self.path / "scores" / row.name]))
        if row.name in self.left_out or not (begun or row.quoted):
            return None  # and the inputs that only this row reads need not be at hand
        runs = {task.run: task.finished() for task in chain(*self._chains(row))}
        if not (all(runs.values()) and all(by_choice := [*map(self._scores, self._trials(row))])):
            return None
        chosen, tried = self._choose(row)
        seeds = {split: self._scores(tasks) for split, tasks in self._finals(row, chosen).items()}
        minutes = sum(map(_minutes, runs)) / (1 if row.all_seeds else len(row.seeds))
        seeds = {split: its for split, its in seeds.items() if its}
        return RowResult(chosen, tried, seeds, by_choice[0] if tried else [], minutes)

    def _trials(self, row: Row) -> list[list[Scoring]]:
        """For each of its choices. A row that neither trains nor chooses needs none."""
        metrics = [name for name in self.plan.metrics if name not in SLOW_METRICS]
        choices = row.choices if row.trainers or row.choices[1:] else ()
        return [[*self._scorings(row, "val", choice, metrics)] for choice in choices]

    def _choose(self, row: Row) -> tuple[Json, list[float]]:
        tried = [fmean(s.overall["CIDEr"] for s in self._scores(its)) for its in self._trials(row)]
        return row.choices[tried.index(max(tried))] if tried else {}, tried

    def _finals(self, row: Row, choice: Json) -> dict[str, list[Scoring]]:
        splits = () if row.quoted else self.splits_of(row)
        return {split: [*self._scorings(row, split, choice, self.metrics)] for split in splits}

    def _check(self, row: Row, task: Training, saving: bool) -> None:
        run, saved, now = RunFolder(task.run), task.saved(), task.recipe
        was = saved["recipe"]
        if partly := set(_deciding(now, run)) - was.keys():
            entry = self.contents.entry(row)  # With no record at all, `train` compares it.
            assumed = {key: value for key, value in now.items() if key not in entry}
            was = assumed | self.contents.shown_by(run, row) | (was or entry)
        for key in _deciding(now | was, run):
            if digest_of(was.get(key)) != digest_of(now.get(key)):
                verb = "may have been" if was.get(key) == UNKNOWN else "was"
                raise CaptionerError(f"{task.run}: {verb} started with another {key}; {_REMEDY}")
        if saved["weights"] not in ({}, checksums(task.run)):
            raise CaptionerError(f"{task.run}: has other weights than the study gave it; {_REMEDY}")
        if partly and saving:
            task.save(finished=saved["finished"])

    def _chains(self, row: Row) -> list[list[Training]]:
        """For each run that the row scores, those that it starts from, and then itself."""
        members = (member for seed in row.seeds for member in row.members(seed))
        return [[self._training(step, seed) for step in its.lineage] for its, seed in members]

    def _training(self, row: Row, seed: int) -> Training:
        init = self.run_path(row.base, seed) if row.base else row.init
        options: Json = {"model": row.model, "size": row.size, "init": init}
        options["settings"] = row.settings | {"seed": seed}
        return Training(
            f"{row.name}, seed {seed}: training",
            self.path / "scores" / row.name / f"training-seed{seed}.json",
            options | self.plan.inputs_of(row) | {"out": self.run_path(row, seed)},
            self.contents.times([row]),
            self.contents.of(row),
        )

    def _scorings(
        self, row: Row, split: str, choice: Json, metrics: list[str]
    ) -> Iterator[Scoring]:
        settings = {k: v for k, v in row.settings.items() if k.startswith("decode.")} | choice
        options_of, further = self.plan.metric_options(metrics, split), self._tests.get(split)
        code = [Path(name) for name in metrics if name.endswith(".py")]
        code += [path for its in options_of.values() for path in its.values()]
        how = [settings, [Path(name).name for name in metrics], [*map(self.contents.file, code)]]
        data = further.whole if further else None if row.trainers else self.contents.whole
        said = "".join(f", {key}={value}" for key, value in choice.items())
        for label, made, options in self._captioners(row, split, settings):
            name = f"{split}-{label.replace(' ', '')}-{digest_of([made, how, data])}.json"
            yield Scoring(
                f"{row.name}, {label}{said}: {split}",
                self.path / "scores" / row.name / name,
                options | {"metrics": options_of},
                self.contents.times(row.trainers or [row], *code, *row.results.values()),
                None if row.trainers else self.contents.references(split),
            )

    def _captioners(
        self, row: Row, split: str, settings: Json
    ) -> Iterator[tuple[str, object, Json]]:
        """Each one's label, what it is made of, and the options with which it is scored."""
        plan, trainers = self.plan, row.trainers or (row,)
        files = {name: path for t in trainers for name, path in plan.inputs_of(t).items()}
        files |= {name: at for name, at in plan.tests.get(split, {}).items() if name in files}
        options: Json = {"features": files["features"]}
        options |= {} if row.trainers else {"language": plan.language}
        if path := row.results.get(split):
            yield "results", [self.contents.file(path), plan.language], options | {"results": path}
            return
        options |= {"split": "val" if split == "val" else "test", "stage": row.stage}
        options |= {"settings": settings, "prompt": row.prompt}
        options |= {name: files.get(name) for name in ("captions", "relations")}
        options["model_file"] = [t.model for t in trainers if t.model and t.model.endswith(".py")]
        if row.run:
            code = [*map(self.contents.file, map(Path, options["model_file"]))]
            engine = self._fingerprint(row.run, row.stage, row.prompt)
            yield "run", [engine, code, plan.language], options | {"runs": row.run}
            return
        groups = {f"seed {seed}": [seed] for seed in row.seeds}
        for label, seeds in {"all seeds": row.seeds}.items() if row.all_seeds else groups.items():
            members = chain(*zip(*map(row.members, seeds), strict=True))
            runs = {self.run_path(trainer, seed): trainer for trainer, seed in members}
            made = [self._identity(RunFolder(run), its, row.stage) for run, its in runs.items()]
            yield label, made, options | {"runs": [*runs]}

    def _identity(self, run: RunFolder, row: Row, stage: str | None) -> list[object]:
        """What made it, its weights, any decoding that a sweep saved, and its test images."""
        recipe = self.contents.of(row)
        made = {key: recipe.get(key) for key in _deciding(recipe, run)}
        test = [self.contents.view(view, test=True) for view in run.stored.views]
        return [made, checksums(run.path)[run.choose_stage(stage)], run.stored.tuned, test]

    def _scores(self, tasks: Sequence[Scoring]) -> list[Scores]:
        return [] if _unscored([tasks]) else [self._read(task.result) for task in tasks]


def _unscored(groups: Iterable[Sequence[Scoring]]) -> list[Scoring]:
    return [task for task in chain(*groups) if not task.result.exists()]


def _fingerprint(run: str, stage: str | None, prompt: str | None) -> dict[str, str]:
    return open_engine(run, stage=stage, prompt=prompt).fingerprint()


def _deciding(recipe: Json, run: RunFolder) -> list[str]:
    """Its keys, with only those views that the run reads."""
    views = [f"{view} view" for view in run.stored.views]
    return [key for key in recipe if not key.endswith(" view")] + views


def _minutes(run: Path) -> float:
    return sum({entry["stage"]: entry["seconds"] for entry in RunFolder(run).log()}.values()) / 60
