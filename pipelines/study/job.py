"""A study from start to end: check the plan, do what is missing, and write the tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extract.base.errors import Error
from extract.base.files import remove_partial_files
from extract.base.outputs import claim_output, free_stem, replacing
from extract.base.paths import PathLike
from extract.base.progress import counting
from pipelines.study import tables
from pipelines.study.folder import StudyFolder
from pipelines.study.plan import Row, read_plan
from pipelines.study.rehearsal import rehearse
from pipelines.study.summary import detectable_gains, summarise
from pipelines.study.tasks import Task
from pipelines.study.workers import Worker, workers

logger = logging.getLogger(__name__)

_FORMS = {".md": tables.markdown, ".tex": tables.latex, ".csv": tables.csv}


@dataclass(frozen=True)
class StudyResult:
    split: str  # that the tables are of
    rows: list[dict[str, Any]]  # as in the CSV
    markdown: str
    files: list[Path]
    failures: dict[str, str]  # why each task that failed did so


def run_study(
    plan: PathLike,
    out: PathLike,
    *,
    rows: Sequence[str] = (),
    inputs: Mapping[str, PathLike | None] | None = None,
    seeds: int | Sequence[int] | None = None,
    test: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    device: str = "auto",
    address: str | None = None,
) -> StudyResult:
    """Train and validate the plan's `rows`, by default all, in the folder `out`; or resume there.

    With `test`, also score the test split, as validation chose. The tables hold every row that is
    complete in `out`. `inputs`, such as "features", and `seeds` (or a count) replace the plan's.
    With `dry_run`, write nothing: the result's rows are what has yet to train, and its hours.
    """
    read = read_plan(plan, inputs, seeds)
    folder, split = StudyFolder(read, Path(out), test), "test" if test else "val"
    if dry_run:
        folder.check(saving=False)
        _, costs = rehearse(folder, rows, device)
        return StudyResult(split, costs, tables.forecast(costs, detectable_gains(folder)), [], {})
    with claim_output(out, kind="folder", inputs=[read.path, *read.inputs.values()]):
        for place in (folder.path, *(folder.path / "scores" / name for name in read.rows)):
            remove_partial_files(place)
        folder.check(saving=True)
        (wanted, costs), failures = rehearse(folder, rows, None), {}
        if runs := sum(cost["runs"] for cost in costs):
            logger.info("%d run(s) to train; --dry-run projects their hours", runs)
        if any(map(folder.ready, wanted)):
            with workers(jobs, device, address) as idle:
                failures = _work_through(folder, wanted, idle)
        summary = summarise(folder)
        stem = free_stem(Path(out, "table" if test else "table-val"), _FORMS)
        files = [Path(f"{stem}{suffix}") for suffix in _FORMS]
        for file, form in zip(files, _FORMS.values(), strict=True):
            with replacing(file) as partial:
                partial.write_bytes(form(summary).encode(errors="replace"))
    return StudyResult(split, summary.rows, tables.markdown(summary), files, failures)


def _work_through(folder: StudyFolder, rows: Sequence[Row], idle: list[Worker]) -> dict[str, str]:
    """A task that fails holds up only those that need it. A failure of the system ends all."""
    failures: dict[str, str] = {}
    running: dict[Future[list[str]], tuple[Task, Worker]] = {}
    started: set[Path] = set()
    warned: set[str] = set()

    def waiting() -> Iterator[Task]:
        return (t for row in rows for t in folder.ready(row) if t.result not in started)

    with counting("Studying", unit="tasks") as progress:
        while True:
            while idle and (task := next(waiting(), None)):
                started.add(task.result)
                worker = idle.pop()
                running[worker(task)] = task, worker
            if not running:
                return failures
            progress.note = "; ".join(task.name for task, _ in running.values())
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, worker = running.pop(future)
                idle.append(worker)
                if error := future.exception():
                    failures[task.name] = _cause(error)
                    logger.warning("%s failed: %s", task.name, failures[task.name])
                    continue
                for warning in [text for text in future.result() if text not in warned]:
                    warned.add(warning)
                    logger.warning("%s: %s", task.name, warning)
                logger.info("%s is done", task.name)
                progress.advance()


def _cause(error: BaseException) -> str:
    if isinstance(wrapped := getattr(error, "cause", None), BaseException):  # by Ray
        error = wrapped
    if isinstance(error, KeyboardInterrupt | OSError):
        raise error
    return " ".join((str(error) if isinstance(error, Error) else repr(error)).split())
