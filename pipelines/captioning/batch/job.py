"""A batch job from start to end: list, caption what is new, write."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from captioner.runs.folder import ModelFiles, RunPaths
from extract.base.errors import SettingsError
from extract.base.outputs import claim_output
from extract.base.paths import PathLike, as_paths, printable
from extract.base.progress import counted, counting
from pipelines.captioning.batch.journal import Journal, journal_path, open_journal
from pipelines.captioning.batch.resuming import Output
from pipelines.captioning.batch.sidecars import Sidecars
from pipelines.captioning.batch.sources import Job, list_items
from pipelines.captioning.batch.worker import Finish, Outcome, Placement, Setup, outcomes
from pipelines.captioning.bundle_manifest import exported_among
from pipelines.captioning.output import Entry, Layout

logger = logging.getLogger(__name__)

_BATCHES_A_JOB = 8  # the work that a kill can lose


@dataclass(frozen=True)
class CaptioningResult:
    out: Path | None
    captioned: int  # images, by this call
    unchanged: int
    flagged: int  # of all those, the ones under `min_confidence`
    sidecars_kept: int
    skipped: dict[str, str]  # each with its cause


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
    figures: PathLike | None = None,
    font: PathLike | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: str = "auto",
    address: str | None = None,
    gpus_per_worker: float | None = None,
    stage: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    model_file: ModelFiles = None,
    relations: PathLike | None = None,
) -> CaptioningResult:
    """Caption files, folders, archives or a store into `out`, sidecars or both. It resumes.

    `format` is by default that of `out`'s suffix. The arguments from `stage` on are those of
    `Captioner.load`.
    """
    if not (out or sidecar):
        raise SettingsError("a batch job needs --out or --sidecar")
    if not out and (format or n_best > 1 or min_confidence is not None):
        raise SettingsError("--format, --n-best and --min-confidence need --out, beside --sidecar")
    given = as_paths(paths)
    target = Path(out) if out else None
    layout = Layout.of(format, target, n_best, min_confidence)
    loading = {"stage": stage, "preset": preset, "model_file": model_file, "relations": relations}
    setup = Setup.of(given, run, seed, figures, font, settings=settings, **loading)
    sidecars = Sidecars(overwrite) if sidecar else None
    inputs = [*given, *setup.runs, *as_paths(model_file or ()), relations, font]
    with (
        claim_output(target, inputs=inputs),
        claim_output(setup.figures, inputs=setup.runs, kind="folder"),
        open_journal(target and journal_path(target)) as journal,
    ):
        output = Output(target, journal, setup, overwrite) if target else None
        items = counted(list_items(given), "Finding the images")
        items = sidecars.checked(items, only_lacking=not target) if sidecars else items
        journal.take(items, setup.lacks_figure)
        layout.check_names(item.name for item in journal.items())
        named, todo, others = journal.counts()

        def finish(job: Job, found: Sequence[Outcome]) -> None:
            journal.save(job, found)
            for item, (_, entry, _) in zip(job.images, found, strict=True):
                if sidecars and entry:
                    sidecars.write(item, entry["caption"])

        if todo:
            placement = Placement(workers, device, address, gpus_per_worker)
            _caption(setup, layout, journal, finish, placement, named, todo)
        skipped, flagged = {}, 0

        def entries() -> Iterator[tuple[str, Entry]]:
            nonlocal flagged
            for item, (_, entry, cause) in counted(journal.outcomes(), "Writing", named):
                if not entry:
                    skipped[printable(item.name)] = cause or ""
                    continue
                if sidecars and not sidecars.write(item, entry["caption"]):
                    sidecars.kept += 1
                flagged += layout.flags(entry)
                yield item.name, entry

        if output:
            output.write(layout.lines(entries()))
        else:
            deque(entries(), maxlen=0)  # for the sidecars and the counts
    if others:
        logger.warning("%s: leaves out %d earlier image(s) that were not named now", target, others)
    kept = sidecars.kept if sidecars else 0
    return CaptioningResult(target, todo - len(skipped), named - todo, flagged, kept, skipped)


def _caption(
    setup: Setup,
    layout: Layout,
    journal: Journal,
    finish: Finish,
    placement: Placement,
    named: int,
    todo: int,
) -> None:
    exported, on_ray = exported_among(setup.runs), False
    if exported and placement.device == "auto":
        placement = placement._replace(device="cpu")
    workers, device, address, gpus_per_worker = placement
    may_have_gpus = not exported and device in ("auto", "cuda")
    if workers or address or gpus_per_worker or (workers is None and may_have_gpus):
        from pipelines.captioning.batch import on_cluster  # It needs torch.

        on_ray = on_cluster.is_wanted(placement)
    # Also before Ray, so that weights are downloaded once, and a wrong setting is refused early.
    worker = setup.load("cpu" if on_ray else device)
    layout.check_candidates(worker.about.most_candidates)
    with counting("Captioning", named, done=named - todo) as task:

        def advance(job: Job, found: Sequence[Outcome]) -> None:
            finish(job, found)
            task.advance(len(job.images))

        size = _BATCHES_A_JOB * worker.about.batch_size
        if on_ray:
            del worker
            on_cluster.run(setup, journal, todo, size, advance, placement)
            return
        for job in journal.jobs(size):
            advance(job, [*outcomes(worker, job)])
