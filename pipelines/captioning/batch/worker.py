"""Captioning some items, in this process or in one of Ray's."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from PIL import Image

from captioner.runs.folder import RunPaths
from extract.archives import MemberReader
from extract.base.errors import SettingsError
from extract.base.paths import PathLike, printable
from extract.base.settings import flatten
from extract.images import FoundImage, ImageError
from pipelines.captioning.attention_figure import (
    draw_on_tile,
    figure_path,
    load_font,
    make_tile,
    save_figure,
)
from pipelines.captioning.batch.sources import Item, Job, Version, store_among
from pipelines.captioning.bundle_manifest import exported_among
from pipelines.captioning.caption import Caption
from pipelines.captioning.captioner import Captioner, chosen_runs
from pipelines.captioning.engines.interface import About
from pipelines.captioning.output import Entry, entry_of


class Outcome(NamedTuple):
    version: Version
    entry: Entry | None
    cause: str | None = None  # of there being no entry


Finish = Callable[[Job, Sequence[Outcome]], None]


class Placement(NamedTuple):
    """Where a job is asked to run."""

    workers: int | None
    device: str
    address: str | None
    gpus_per_worker: float | None


class Worker(Protocol):
    about: About

    def captions(self, items: Sequence[Item]) -> Iterator[Caption | str]:
        """For each, its caption, or why it has none. Sampling follows the first one's position."""


@dataclass(frozen=True)
class Setup:
    """Plain values, from which any process can load the same worker."""

    runs: list[Path]
    options: Mapping[str, Any]  # of `Captioner.load`, but for the device
    store: Path | None = None
    seed: int = 0
    figures: Path | None = None
    font: Path | None = None
    folder: Path = field(default_factory=Path.cwd)  # which relative paths start from

    @classmethod
    def of(
        cls,
        paths: Sequence[Path],
        run: RunPaths | None,
        seed: int,
        figures: PathLike | None,
        font: PathLike | None,
        **options: Any,
    ) -> "Setup":
        options["settings"] = flatten(options["settings"] or {})
        drawn, lettering = (Path(path) if path else None for path in (figures, font))
        if lettering:
            load_font(lettering)
        runs = chosen_runs(run)
        return cls(runs, options, store_among(paths), seed, drawn, lettering)

    def lacks_figure(self, item: Item) -> bool:
        return bool(self.figures and not figure_path(self.figures, item.path).exists())

    def load(self, device: str) -> Worker:
        if not self.store:
            return _ImageWorker(self, device)
        if self.figures or self.options.get("preset"):
            raise SettingsError(f"{self.store}: is a store; --attention and --preset need images")
        if exported := exported_among(self.runs):
            raise SettingsError(f"{exported.path}: an ONNX bundle captions images, not a store")
        from pipelines.captioning.batch.stored import StoreWorker  # It needs torch.

        return StoreWorker(self.store, self.runs, self.options, self.seed, device)

    def __call__(self, device: str, threads: int, rehearse: bool) -> Callable[[Job], Any]:
        """On a Ray worker."""
        with suppress(OSError):  # Another node need not have it, if all paths are absolute.
            os.chdir(self.folder)
        worker = self.load(device)
        if rehearse and isinstance(worker, _ImageWorker):
            worker.captioner.caption(Image.new("RGB", (640, 480)))
        return lambda job: [*outcomes(worker, job)]


def outcomes(worker: Worker, job: Job) -> Iterator[Outcome]:
    # Taken before the pixels, so that a file that changes meanwhile is captioned again.
    versions = [item.version() for item in job.images]
    for version, found in zip(versions, worker.captions(job.images), strict=True):
        yield (
            Outcome(version, None, found)
            if isinstance(found, str)
            else Outcome(version, entry_of(found))
        )


class _ImageWorker:
    def __init__(self, setup: Setup, device: str) -> None:
        self._setup = setup
        self.captioner = Captioner.load(setup.runs, device=device, **setup.options)
        self.about = self.captioner.engine.about
        self._reader = MemberReader()  # kept, so that an archive is read in one pass over all jobs

    def captions(self, items: Sequence[Item]) -> Iterator[Caption | str]:
        figures, font = self._setup.figures, self._setup.font
        found = self.captioner.outcomes(
            [cast(FoundImage, item.image) for item in items],
            attention=bool(figures),
            keep=make_tile if figures else None,
            reader=self._reader,
        )
        with self.captioner.engine.seeded(self._setup.seed + items[0].position):
            for item, outcome in zip(items, found, strict=True):
                if isinstance(outcome, ImageError):
                    yield outcome.cause
                    continue
                if figures:
                    title = printable(item.name)
                    figure = draw_on_tile(outcome.kept, outcome.caption, title=title, font=font)
                    save_figure(figure, figures, item.path)
                yield outcome.caption
