"""What reduced precision does to features: `python -m benchmarks.precision_error IMAGES`."""

from pathlib import Path
from typing import get_args

import click
import numpy as np
import torch
from torchvision.ops import box_iou

from captioner.devices import pick_device
from extract.extractor import Extractor
from extract.images.decoding import decode_image
from extract.images.finding import find_images
from extract.settings import PRESETS, Precision
from extract.spec import ExtractorSpec
from extract.store import ViewRecord

SAME_BOX = 0.9  # intersection over union


def compare(reduced: ViewRecord, exact: ViewRecord) -> tuple[float, float]:
    """The share of the exact rows that are found again, and the relative error in those."""
    ours, theirs = reduced.features, exact.features
    if exact.boxes is not None:
        overlap, match = box_iou(torch.tensor(exact.boxes), torch.tensor(reduced.boxes)).max(1)
        found = (overlap >= SAME_BOX).numpy()
        ours, theirs = ours[match.numpy()[found]], theirs[found]
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return len(theirs) / len(exact.features), float(error)


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--preset", type=click.Choice(list(PRESETS)), default="light", show_default=True)
@click.option("--count", type=click.IntRange(1), default=8, show_default=True)
@click.option("--device", default="auto")
@click.option(
    "--precision",
    "precisions",
    type=click.Choice(get_args(Precision)),
    multiple=True,
    default=("float16", "bfloat16"),
    show_default=True,
)
def main(folder: Path, preset: str, count: int, device: str, precisions: list[Precision]) -> None:
    images = {str(found.path): decode_image(found.path) for found in find_images([folder])[:count]}

    def records(view: str, precision: Precision) -> list[ViewRecord]:
        spec = ExtractorSpec.resolve([view], {"precision": precision}, preset=preset)
        return Extractor(spec, pick_device(device))(view, images)

    click.echo("| View | Precision | Rows found again | Relative error: mean | worst |")
    click.echo("|---|---|---|---|---|")
    for view in PRESETS[preset]:
        exact = records(view, "float32")
        for precision in precisions:
            found, errors = np.array(list(map(compare, records(view, precision), exact))).T
            figures = f"{found.mean():.1%} | {errors.mean():.2%} | {errors.max():.2%}"
            click.echo(f"| {view} | {precision} | {figures} |")


if __name__ == "__main__":
    main()
