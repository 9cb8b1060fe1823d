"""Captioning a job's items, in this process or on the Ray pool that extraction uses."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from captioner.decoding.steering import Steering
from extract.archives.reading import MemberReader
from extract.base.errors import SettingsError
from extract.base.paths import PathLike, printable
from extract.images.decoding import ImageError
from extract.settings import DEFAULT_BATCH_SIZES
from extract.store.origins import Version
from pipelines.captioning.attention_figure import draw_on_tile, figure_path, make_tile, save_figure
from pipelines.captioning.batch.items import Item, Outcome
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.captioner import Captioner
from pipelines.captioning.engines.interface import Engine

if TYPE_CHECKING:
    from pipelines.cluster.placement import Placement

_BATCHES_A_JOB = 8  # the work that a kill can lose
_GPU_JOB_FACTOR = DEFAULT_BATCH_SIZES["cuda"] // DEFAULT_BATCH_SIZES["cpu"]


@dataclass(frozen=True)
class Worker:
    engine: Engine
    inputs: list[Path]  # that every node of a cluster must see
    n_best: int
    seed: int
    figures: Path | None
    font: PathLike | None
    steering: Steering
    folder: Path = field(default_factory=Path.cwd)  # which relative paths start from
    reader: MemberReader = field(default_factory=MemberReader)  # one pass over an archive

    def load(self, device: str | None) -> int:
        """The images in a job, the unit of work, retry and resume. With no device, only check."""
        if device:
            self.engine.load(device)
        else:
            self.engine.check()
        if self.n_best > (most := self.engine.most_candidates):
            raise SettingsError(
                f"--n-best {self.n_best} is above the {most} on offer; "
                "raise decode.beam or decode.samples"
            )
        return _BATCHES_A_JOB * self.engine.batch_size

    def lacks_figure(self, item: Item, drawn_in: str) -> bool:
        """A figure that was not drawn with the saved caption may be of another picture or model."""
        path = self.figures and figure_path(self.figures, item.path)
        return bool(path and not (drawn_in == printable(path.parent.absolute()) and path.exists()))

    def outcomes(self, items: Sequence[Item], *, to_save: bool = True) -> Iterator[Outcome]:
        """Sampling follows the first one's position."""
        # Taken before the pixels, so that a file that changes meanwhile is captioned again.
        versions = [item.version() if to_save else Version() for item in items]
        sources = (item.source(self.reader) for item in items)
        keep = make_tile if self.figures else None
        found = Captioner(self.engine).outcomes(sources, self.steering, bool(keep), keep)
        with self.engine.seeded(self.seed + items[0].position):
            for item, version, outcome in zip(items, versions, found, strict=True):
                if isinstance(outcome, ImageError):
                    yield Outcome(item, version, None, outcome.cause)
                    continue
                caption, image = outcome
                entry = caption.to_json(attention=False)
                if self.figures:
                    figure = draw_on_tile(image.kept, caption, printable(item.name), self.font)
                    save_figure(figure, self.figures, item.path)
                    entry["figures"] = printable(self.figures.absolute())
                yield Outcome(item, version, entry)

    def start(self, device: str, threads: int, rehearse: bool) -> Callable[["Job"], list[Outcome]]:
        """On a Ray worker."""
        with suppress(OSError):  # Another node need not have it, if all paths are absolute.
            os.chdir(self.folder)
        self.engine.load(device)
        if rehearse and not self.engine.needs_names:
            Captioner(self.engine).caption(Image.new("RGB", (640, 480)))
        return lambda job: [*self.outcomes(job.images)]


def place_on_ray(
    engine: Engine, workers: int | None, device: str, address: str | None, gpus: float | None
) -> "Placement | None":
    """Unasked, only for several GPUs: one process already uses every core, and starts sooner."""
    device = "cpu" if device == "auto" and not engine.can_use_gpu else device
    is_asked = workers or address or gpus
    if not is_asked and (workers == 0 or device not in ("auto", "cuda")):
        return None
    import torch

    from pipelines.cluster.placement import Placement

    placement = Placement(workers, device, address, gpus)
    is_wanted = is_asked or torch.cuda.device_count() > 1
    return placement if is_wanted and placement.uses_ray() else None


@dataclass(frozen=True)
class Job:
    images: list[Item]


def run_on_ray(
    worker: Worker, journal: Journal, size: int, placement: "Placement", finish: Callable[..., None]
) -> None:
    """`finish` gets each job's outcomes. `size` is that of a job on a CPU."""
    needed = [path.absolute() for path in worker.inputs]
    written = worker.figures and worker.figures.absolute()
    with placement.pool() as pool:
        size *= _GPU_JOB_FACTOR if pool.share.gpus else 1
        pool.start(worker.start, needed, written, math.ceil(journal.counts()[1] / size))
        for job, outcomes, crash in pool.run(map(Job, journal.jobs(size))):
            finish([Outcome(job.images[0], Version(), None, crash)] if crash else outcomes)
