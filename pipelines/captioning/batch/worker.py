"""Captioning a job's items, in this process or in one of Ray's."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from extract.archives import MemberReader
from extract.base.paths import PathLike, printable
from extract.images import ImageError
from extract.store.origins import Version
from pipelines.captioning.attention_figure import draw_on_tile, figure_path, make_tile, save_figure
from pipelines.captioning.batch.sources import Item, Job, Outcome
from pipelines.captioning.captioner import Captioner
from pipelines.captioning.engines.interface import Engine


@dataclass(frozen=True)
class Worker:
    engine: Engine
    inputs: list[Path]  # that every node of a cluster must see
    seed: int
    figures: Path | None
    font: PathLike | None
    folder: Path = field(default_factory=Path.cwd)  # which relative paths start from
    reader: MemberReader = field(default_factory=MemberReader)  # one pass over an archive

    def lacks_figure(self, item: Item) -> bool:
        return bool(self.figures and not figure_path(self.figures, item.path).exists())

    def outcomes(self, items: Sequence[Item], *, to_save: bool = True) -> Iterator[Outcome]:
        """Sampling follows the first one's position."""
        # Taken before the pixels, so that a file that changes meanwhile is captioned again.
        versions = [item.version() if to_save else Version() for item in items]
        found = Captioner(self.engine).outcomes(
            [item.image or item.name for item in items],
            attention=bool(self.figures),
            keep=make_tile if self.figures else None,
            reader=self.reader,
        )
        with self.engine.seeded(self.seed + items[0].position):
            for item, version, outcome in zip(items, versions, found, strict=True):
                if isinstance(outcome, ImageError):
                    yield Outcome(version, None, outcome.cause)
                    continue
                if self.figures:
                    title = printable(item.name)
                    figure = draw_on_tile(outcome.image.kept, outcome.caption, title, self.font)
                    save_figure(figure, self.figures, item.path)
                yield Outcome(version, outcome.caption.to_json(attention=False))

    def start(self, device: str, threads: int, rehearse: bool) -> Callable[[Job], list[Outcome]]:
        """On a Ray worker."""
        with suppress(OSError):  # Another node need not have it, if all paths are absolute.
            os.chdir(self.folder)
        self.engine.load(device)
        if rehearse and not self.engine.needs_names:
            next(Captioner(self.engine).outcomes([Image.new("RGB", (640, 480))]))
        return lambda job: [*self.outcomes(job.images)]
