"""`caption` from start to end: list the images, caption those that are new, and write."""

import logging
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from captioner.runs.folder import RunPaths
from extract.archives import on_disk
from extract.base.errors import SettingsError, examples
from extract.base.outputs import OutputError, claim_output
from extract.base.paths import PathLike, as_paths, printable
from extract.base.progress import counted, counting
from pipelines.captioning.attention_figure import load_font
from pipelines.captioning.batch.journal import Journal, open_journal
from pipelines.captioning.batch.results import Results
from pipelines.captioning.batch.sidecars import Sidecars
from pipelines.captioning.batch.sources import Job, Outcome, list_items, store_among
from pipelines.captioning.batch.users_work import UsersWork
from pipelines.captioning.batch.worker import Worker
from pipelines.captioning.engines.interface import Engine, EngineOptions
from pipelines.captioning.loading import chosen_runs, open_engine
from pipelines.captioning.output import Layout, Row

logger = logging.getLogger(__name__)

_BATCHES_A_JOB = 8  # the work that a kill can lose


@dataclass(frozen=True)
class CaptioningResult:
    out: Path | None
    captioned: int  # images, by this call
    unchanged: int
    flagged: int  # of all those, the ones under `min_confidence` that nobody has corrected
    sidecars_kept: int
    skipped: dict[str, str]  # each with its cause
    kept: dict[str, int] = field(default_factory=dict)  # by the kinds that `discard` takes
    discarded: dict[str, int] = field(default_factory=dict)


def caption_images(
    paths: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    run: RunPaths | None = None,
    format: str | None = None,
    n_best: int = 1,
    min_confidence: float | None = None,
    sidecar: bool = False,
    overwrite: bool = False,
    discard: str | Iterable[str] = (),
    figures: PathLike | None = None,
    font: PathLike | None = None,
    seed: int = 0,
    workers: int | None = None,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    echo: Callable[[str], None] | None = None,
    **options: Unpack[EngineOptions],
) -> CaptioningResult:
    """Caption files, folders, archives or a store into `out`, sidecars or both. It resumes.

    With neither, `echo` gets the text as it comes. `options` are those of `Captioner.load`.
    """
    if not (out or sidecar or echo):
        raise SettingsError("a batch job needs --out or --sidecar")
    if sidecar and not out and (format or n_best > 1 or min_confidence is not None):
        raise SettingsError("--format, --n-best and --min-confidence need --out, beside --sidecar")
    given, runs, target = as_paths(paths), chosen_runs(run), Path(out) if out else None
    store, device, users = store_among(given), options.get("device", "auto"), UsersWork(discard)
    engine = open_engine(runs, store, **options)
    layout = Layout(format, n_best, min_confidence, engine.has_scores, target)
    worker = Worker(engine, seed, Path(figures) if figures else None, font)
    if font:
        load_font(font)
    inputs = [*given, *runs, *as_paths(options.get("model_file") or ()), options.get("relations")]
    with (
        claim_output(target, inputs=[*inputs, font]),
        claim_output(figures, inputs=runs, kind="folder"),
        open_journal(target) as journal,
    ):
        items = counted(list_items(given), "Finding the images")
        if echo and not (out or sidecar):
            journal.take(items, worker.lacks_figure)
            layout.check_names(journal.named())
            _load(engine, device, layout)
            return _print(worker, journal, layout, echo)

        fingerprint = engine.fingerprint() | {"--seed": str(seed)}
        if target and (differing := journal.adopt(fingerprint)) and not overwrite:
            raise OutputError(
                f"{target}: was begun with another {differing[0].removesuffix(' 1')}; name another "
                "file, or pass --overwrite to caption again all that nobody has corrected"
            )
        results = Results(target, layout, journal, users) if target else None
        sidecars = Sidecars(fingerprint, overwrite, users) if sidecar else None
        if sidecars:
            items = sidecars.checked(items, None if target else journal)
        journal.take(items, worker.lacks_figure)
        layout.check_names(name for _, name in journal.names())
        named, todo = journal.counts()
        if results and todo:
            results.recognise()
        if sidecars:
            sidecars.catch_up(journal)
        if todo:
            placement = workers, device, address, gpus_per_worker
            _caption(worker, journal, layout, sidecars, placement, [*runs, *as_paths(store or ())])
        if results:
            results.write()
        skipped = journal.skipped()
    if users.outdated:
        logger.warning(
            "%d image(s) have changed since a person wrote their captions, which are kept: %s",
            *(len(users.outdated), examples(sorted(users.outdated))),
        )
    return CaptioningResult(
        out=target,
        captioned=todo - len(skipped),
        unchanged=named - todo,
        flagged=results.flagged if results else 0,
        sidecars_kept=users.kept["sidecars"],
        skipped=skipped,
        kept=dict(users.kept),
        discarded=dict(users.discarded),
    )


def _load(engine: Engine, device: str, layout: Layout) -> int:
    """The images in a job."""
    engine.load(device)
    if layout.n_best > engine.most_candidates:
        raise SettingsError(
            f"--n-best {layout.n_best} is above the {engine.most_candidates} on offer; "
            "raise decode.beam or decode.samples"
        )
    return _BATCHES_A_JOB * engine.batch_size


def _print(
    worker: Worker, journal: Journal, layout: Layout, echo: Callable[[str], None]
) -> CaptioningResult:
    """All are one job, of which nothing is saved."""
    [job], skipped, flags = journal.jobs(journal.counts()[0]), {}, []

    def rows() -> Iterator[Row]:
        found = worker.outcomes(job.images, to_save=False)
        for item, (_, entry, cause) in zip(counted(job.images, "Captioning"), found, strict=True):
            if entry:
                flags.append(layout.flags(entry))
                yield from layout.rows(item.name, entry)
            else:
                skipped[printable(item.name)] = str(cause)

    lines = layout.lines(rows())
    for line in ["".join(lines)] if layout.format in ("json", "coco") else lines:
        echo(line)
    return CaptioningResult(None, len(flags), 0, sum(flags), 0, skipped)


def _caption(
    worker: Worker,
    journal: Journal,
    layout: Layout,
    sidecars: Sidecars | None,
    asked: tuple[int | None, str, str | None, float | None],
    needed: list[Path],
) -> None:
    (workers, device, address, gpus), (named, todo), on_ray = asked, journal.counts(), False
    if device == "auto" and not worker.engine.can_use_gpu:
        device = "cpu"
    if workers or address or gpus or (workers is None and device in ("auto", "cuda")):
        from pipelines.captioning.batch import on_cluster  # It needs torch.

        placement = on_cluster.Placement(workers, device, address, gpus)
        on_ray = on_cluster.is_wanted(placement)
    # Also before Ray, so that weights are downloaded once, and a wrong setting is refused early.
    engine = worker.engine
    size = _load(deepcopy(engine), "cpu", layout) if on_ray else _load(engine, device, layout)
    with counting("Captioning", named, done=named - todo) as task:

        def finish(job: Job, found: Iterable[Outcome]) -> None:
            outcomes = []
            for pair in zip(job.images, found, strict=True):
                outcomes.append(pair)
                task.advance()
            journal.save(outcomes)
            if sidecars:
                sidecars.write(outcomes)

        if on_ray:
            first = on_disk(next(journal.jobs(1)).images[0].path)
            needed = [path.absolute() for path in (*needed, first) if path.exists()]
            figures = worker.figures and worker.figures.absolute()
            on_cluster.CaptionWork(worker.start, needed, figures, finish).run(
                journal, size, placement
            )
        else:
            for job in journal.jobs(size):
                finish(job, worker.outcomes(job.images))
