"""Captions printed as they come, with nothing saved."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from extract.base.outputs import claim_output
from extract.base.paths import printable
from extract.base.progress import counted
from pipelines.captioning.batch.job import CaptioningResult
from pipelines.captioning.batch.sources import Item, list_items
from pipelines.captioning.batch.worker import Setup
from pipelines.captioning.output import Entry, Layout, entry_of


def stream_captions(
    paths: Sequence[Path],
    write: Callable[[str], None],
    *,
    format: str | None,
    n_best: int,
    min_confidence: float | None,
    device: str,
    **options: Any,
) -> CaptioningResult:
    """The arguments are those of `caption_images`."""
    layout, setup = Layout.of(format, None, n_best, min_confidence), Setup.of(paths, **options)
    distinct: dict[Path, Item] = {}
    for item in counted(list_items(paths), "Finding the images"):
        distinct.setdefault(item.path, item)
    items, skipped, flags = [*distinct.values()], {}, []
    layout.check_names(item.name for item in items)
    worker = setup.load(device)
    layout.check_candidates(worker.about.most_candidates)

    def entries() -> Iterator[tuple[str, Entry]]:
        for item, found in zip(counted(items, "Captioning"), worker.captions(items), strict=True):
            if isinstance(found, str):
                skipped[printable(item.name)] = found
            else:
                flags.append(layout.flags(entry := entry_of(found)))
                yield item.name, entry

    with claim_output(setup.figures, inputs=setup.runs, kind="folder"):
        lines = layout.lines(entries())
        for line in ["".join(lines)] if layout.format in ("json", "coco") else lines:
            write(line)
    return CaptioningResult(None, len(flags), 0, sum(flags), 0, skipped)
