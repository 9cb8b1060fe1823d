"""`caption` from start to end: list the images, caption those that are new, and write."""

import logging
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Unpack

from captioner.runs.folder import RunPaths
from extract.base.errors import SettingsError, examples
from extract.base.outputs import OutputError, claim_output
from extract.base.paths import PathLike, as_paths
from extract.base.progress import counted, counting
from pipelines.captioning.attention_figure import load_font
from pipelines.captioning.batch.journal import Journal, open_journal
from pipelines.captioning.batch.results import Results
from pipelines.captioning.batch.sidecars import Sidecars
from pipelines.captioning.batch.sources import Job, Outcome, list_items, store_among
from pipelines.captioning.batch.tally import Tally
from pipelines.captioning.batch.worker import Worker
from pipelines.captioning.engines.interface import Engine, EngineOptions
from pipelines.captioning.loading import chosen_runs, open_engine
from pipelines.captioning.output import Layout

logger = logging.getLogger(__name__)

_BATCHES_A_JOB = 8  # the work that a kill can lose


@dataclass(frozen=True)
class CaptioningResult:
    out: Path | None
    captioned: int  # images, by this call
    unchanged: int
    flagged: int  # images whose rows say `needs_review`
    sidecars_kept: int
    skipped: dict[str, str]  # each with its cause
    kept: dict[str, int]  # by the kinds that `discard` takes
    discarded: dict[str, int]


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
    engine, tally = open_engine(runs, store_among(given), **options), Tally(discard)
    layout = Layout(format, n_best, min_confidence, engine.has_scores, target)
    worker = Worker(engine, [*runs, *given[:1]], seed, Path(figures) if figures else None, font)
    if font:
        load_font(font)
    inputs = [*given, *runs, *as_paths(options.get("model_file") or ()), options.get("relations")]
    with (
        claim_output(target, inputs=[*inputs, font]),
        claim_output(figures, inputs=runs, kind="folder"),
        open_journal(target) as journal,
    ):
        fingerprint = engine.fingerprint() | {"--seed": str(seed)} if out or sidecar else {}
        if target and (differing := journal.adopt(fingerprint)) and not overwrite:
            raise OutputError(
                f"{target}: was begun with another {differing[0].removesuffix(' 1')}; name another "
                "file, or pass --overwrite to caption again all that nobody has corrected"
            )
        results = Results(target, layout, journal, tally) if target else None
        sidecars = Sidecars(fingerprint, overwrite, tally) if sidecar else None
        items = counted(list_items(given), "Finding the images")
        if sidecars:
            items = sidecars.checked(items, None if target else journal)
        journal.take(items, worker.lacks_figure)
        layout.check_names(name for _, name in journal.names())
        named, todo = journal.counts()
        if results and todo:
            results.recognise()
        if sidecars:
            sidecars.catch_up(journal)

        device = options.get("device", "auto")
        if echo and not (out or sidecar):
            _load(engine, device, layout)
            [job] = journal.jobs(todo)
            _print(worker, job, layout, tally, echo)
        elif todo:
            asked = workers, device, address, gpus_per_worker
            _caption(worker, journal, layout, sidecars, tally, asked)
        if results:
            results.write()
    if tally.outdated:
        logger.warning(
            "%d image(s) have changed since a person wrote their captions, which are kept: %s",
            *(len(tally.outdated), examples(sorted(tally.outdated))),
        )
    return CaptioningResult(
        out=target,
        captioned=todo - len(tally.skipped),
        unchanged=named - todo,
        flagged=len(layout.flagged),
        sidecars_kept=tally.kept["sidecars"],
        skipped=tally.skipped,
        kept=dict(tally.kept),
        discarded=dict(tally.discarded),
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
    worker: Worker, job: Job, layout: Layout, tally: Tally, echo: Callable[[str], None]
) -> None:
    with counting("Captioning", len(job.images)) as task:
        found = tally.count(job, worker.outcomes(job.images, to_save=False), task)
        rows = (layout.rows(item.name, entry) for item, (_, entry, _) in found if entry)
        lines = layout.lines(chain.from_iterable(rows))
        for line in ["".join(lines)] if layout.format in ("json", "coco") else lines:
            echo(line)


def _caption(
    worker: Worker,
    journal: Journal,
    layout: Layout,
    sidecars: Sidecars | None,
    tally: Tally,
    asked: tuple[int | None, str, str | None, float | None],
) -> None:
    workers, device, address, gpus = asked
    engine, (named, todo), on_ray = worker.engine, journal.counts(), False
    if device == "auto" and not engine.can_use_gpu:
        device = "cpu"
    if workers or address or gpus or (workers is None and device in ("auto", "cuda")):
        from pipelines.captioning.batch.on_cluster import CaptionWork, Placement, is_wanted

        on_ray = is_wanted(placement := Placement(workers, device, address, gpus))
    # Also before Ray, so that weights are downloaded once, and a wrong setting is refused early.
    size = _load(deepcopy(engine), "cpu", layout) if on_ray else _load(engine, device, layout)
    with counting("Captioning", named, done=named - todo) as task:

        def finish(job: Job, found: Iterable[Outcome]) -> None:
            journal.save(outcomes := [*tally.count(job, found, task)])
            if sidecars:
                sidecars.write(outcomes)

        if on_ray:
            CaptionWork(worker, finish).run(journal, size, placement)
        else:
            for job in journal.jobs(size):
                finish(job, worker.outcomes(job.images))
