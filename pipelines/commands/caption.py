import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pipelines.commands import _shared


@click.command("caption")
@click.argument("paths", nargs=-1, required=True, type=_shared.PATH)
@_shared.runs_option
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl", "csv", "coco"]),
    default="text",
    show_default=True,
)
@click.option("--n-best", type=click.IntRange(min=1), default=1, help="Captions for each image.")
@_shared.stage_option
@click.option(
    "--preset",
    type=click.Choice(["paper", "light"]),
    help="The extractor, for a run trained on imported features.",
)
@_shared.set_option
@click.option("--seed", type=click.IntRange(0, 2**63), default=0, help="For decode.method=sample.")
@_shared.device_option
@_shared.json_option
def command(
    paths: tuple[Path, ...],
    runs: tuple[Path, ...],
    form: str,
    n_best: int,
    assignments: tuple[str, ...],
    seed: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Caption image files and folders."""
    from captioner.predictor import seeded
    from captioner.settings import parse_assignments
    from extract.images import ImageError, decode_image, find_images
    from pipelines.caption_output import format_captions
    from pipelines.captioning import Captioner

    found = find_images(paths)
    captioner = Captioner.load(runs, settings=parse_assignments(assignments), **options)
    most = 1 if form == "coco" else captioner.predictor.most_candidates
    if n_best > most:
        advice = (
            "COCO results hold one" if form == "coco" else "raise decode.beam or decode.samples"
        )
        raise click.UsageError(f"--n-best {n_best} is above the {most} on offer; {advice}")
    skipped = {}

    def readable() -> Iterator[tuple[str, Any]]:
        for image in found:
            name = _shared.printable(image.given)
            try:
                yield name, decode_image(image.path)
            except ImageError as error:
                skipped[name] = error.cause

    named, pictures = itertools.tee(readable())
    captions = captioner.caption_all(picture for _, picture in pictures)
    pairs = zip((name for name, _ in named), captions, strict=True)
    with seeded(seed, captioner.predictor.device):
        for line in format_captions(pairs, "json" if as_json else form, n_best):
            click.echo(line)
    _shared.exit_if_skipped(skipped)
