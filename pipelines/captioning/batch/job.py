"""`caption` from start to end: list the images, caption those that are new, and write."""

import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

from captioner.decoding.steering import Steering
from captioner.evaluation.loading import files_named
from captioner.runs.folder import RunPaths
from extract.base.errors import SettingsError, examples
from extract.base.outputs import OutputError, claim_output
from extract.base.paths import PathLike, as_paths
from extract.base.progress import Task, counted, counting
from pipelines.captioning.attention_figure import load_font
from pipelines.captioning.batch.items import Outcome, Tally, list_items, named_from, store_among
from pipelines.captioning.batch.journal import Journal, open_journal
from pipelines.captioning.batch.results import Results
from pipelines.captioning.batch.sidecars import Folder, Sidecars
from pipelines.captioning.batch.worker import Worker, place_on_ray, run_on_ray
from pipelines.captioning.captioner import chosen_runs, open_engine
from pipelines.captioning.engines.interface import EngineOptions
from pipelines.captioning.output import Layout

logger = logging.getLogger(__name__)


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
    prefix: str = "",
    suffix: str = "",
    start_with: str = "",
    require: Sequence[str] = (),
    ban: Sequence[str] = (),
    sidecar: bool = False,
    xmp: bool = False,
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
    kinds: list[type[Folder]] = [Folder] * sidecar
    if xmp:
        from pipelines.captioning.batch.xmp import XmpFolder

        kinds.append(XmpFolder)
    is_job = bool(out or kinds)
    if not (is_job or echo):
        raise SettingsError("a batch job needs --out, --sidecar or --xmp")
    if kinds and not out and (format or n_best > 1 or min_confidence is not None):
        raise SettingsError("--format, --n-best and --min-confidence need --out, beside sidecars")
    given, runs, target = as_paths(paths), chosen_runs(run), Path(out) if out else None
    engine, tally = open_engine(runs, store_among(given), **options), Tally(discard)
    layout = Layout(
        format, n_best, min_confidence, engine.has_scores, target, engine.review_below is not None
    )
    drawn = Path(figures) if figures else None
    steering = Steering(prefix, suffix, start_with, require, ban)
    shared = [*filter(Path.exists, runs), *given[:1]]
    worker = Worker(engine, shared, n_best, seed, drawn, font, steering)
    fingerprint = engine.fingerprint() | {"--seed": str(seed)} | steering.flags() if is_job else {}
    if font:
        load_font(font)
    with (
        claim_output(target, inputs=[*given, *runs, *files_named(options), font]),
        claim_output(figures, inputs=runs, kind="folder"),
        open_journal(target, fingerprint) as journal,
    ):
        if journal.differing and not (journal.is_new or overwrite):
            raise OutputError(
                f"{target}: was begun with another {journal.differing[0].removesuffix(' 1')}; name "
                "another file, or pass --overwrite to caption again all that nobody has corrected"
            )
        results = Results(target, layout, journal, tally) if target else None
        sidecars = Sidecars(kinds, fingerprint, overwrite, tally) if kinds else None
        items = counted(list_items(given), "Finding the images")
        if target and layout.image_key == "file_name":
            items = (named_from(target, item) for item in items)
        if sidecars:
            items = sidecars.checked(items, None if target else journal)
        journal.take(items, worker.lacks_figure)
        if format == "coco":
            layout.check_ids(name for _, name in journal.names())
        named, todo = journal.counts()
        if results and todo:
            results.recognise()
        if sidecars:
            sidecars.corrections = results.corrections() if results else {}
            sidecars.write(journal.saved())

        if todo:
            device = options.get("device", "auto")
            on_ray = is_job and place_on_ray(engine, workers, device, address, gpus_per_worker)
            size = deepcopy(worker).load(None) if on_ray else worker.load(device)
            with counting("Captioning", named, done=named - todo) as task:
                save = partial(_save, journal, sidecars, tally, task)
                if on_ray:
                    run_on_ray(worker, journal, size, on_ray, save)
                elif is_job:
                    for job in journal.jobs(size):
                        save(worker.outcomes(job))
                elif echo:
                    [job] = journal.jobs(todo)
                    _print(tally.count(worker.outcomes(job, to_save=False), task), layout, echo)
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


def _save(
    journal: Journal, sidecars: Sidecars | None, tally: Tally, task: Task, found: Iterable[Outcome]
) -> None:
    journal.save(outcomes := [*tally.count(found, task)])
    if sidecars:
        sidecars.write(outcomes)


def _print(outcomes: Iterable[Outcome], layout: Layout, echo: Callable[[str], None]) -> None:
    rows = (row for o in outcomes for row in layout.rows(o.item.name, o.entry))
    lines = layout.lines(rows)
    for line in ["".join(lines)] if layout.format in ("json", "coco") else lines:
        echo(line)
