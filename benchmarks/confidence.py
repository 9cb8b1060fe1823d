"""How well each signal picks out bad captions: `python -m benchmarks.confidence DATA`."""

import json
import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.held_out import Validation
from captioner import Siglip, caption_images, extract_features, score_results

_MADE_UP = 25  # of each kind
_SHAPE = 480, 640, 3


def draw_nothing(folder: Path) -> None:
    """White, black and other flat colours; and noise, from single pixels to blots."""
    chance = np.random.default_rng(0)
    colours = [(255,) * 3, (0,) * 3, *chance.integers(256, size=(_MADE_UP - 2, 3))]
    for number, colour in enumerate(colours):
        Image.fromarray(np.full(_SHAPE, colour, np.uint8)).save(folder / f"blank-{number}.jpg")
        grain = 2 ** (number % 5)
        noise = chance.integers(256, size=(_SHAPE[0] // grain, _SHAPE[1] // grain, 3))
        picture = Image.fromarray(noise.astype(np.uint8)).resize(_SHAPE[1::-1])
        picture.save(folder / f"noise-{number}.jpg")


def area_under_curve(bad: np.ndarray, good: np.ndarray) -> float:
    """The chance that a bad one has the lower value."""
    return float((np.sign(good[:, None] - bad).mean() + 1) / 2)


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--run", default="everyday", show_default=True)
def main(data: Path, run: str) -> None:
    """On the validation split of coco7k, which is in DATA."""
    validation = Validation(data)
    with tempfile.TemporaryDirectory() as scratch:
        images, store, out = (Path(scratch) / name for name in ("images", "store", "out.json"))
        images.mkdir()
        draw_nothing(images)
        for path in validation.paths:
            shutil.copy(path, images)
        extract_features(images, store, preset="modern", workers=0)
        caption_images(store, out, run=run)
        found = {entry["image"]: entry for entry in json.loads(out.read_text())}
        agreement = score_results(out, metrics=[Siglip()], features=store).scores.per_image
    signals = {
        "Log-probability": {name: entry["logprob"] for name, entry in found.items()},
        "Confidence": {name: entry["confidence"] for name, entry in found.items()},
        "SigLIP agreement": {name: scores["SigLIP"] for name, scores in agreement.items()},
    }
    scores = validation.score({p.name: found[p.name]["caption"] for p in validation.paths})
    ranked = sorted(scores.per_image, key=lambda name: scores.per_image[name]["CIDEr"])
    fifth = len(ranked) // 5
    kinds = [ranked[:fifth], *([n for n in found if n.startswith(k)] for k in ("blank", "noise"))]
    click.echo("| Signal | Worst fifth | Blank | Noise | Threshold | Caught: the same three |")
    click.echo("|---|---|---|---|---|---|")
    for title, by_name in signals.items():
        good, *bad = (np.array([by_name[n] for n in kind]) for kind in (ranked[fifth:], *kinds))
        threshold = np.quantile([*good, *bad[0]], 0.2)  # flags a fifth of the photographs
        areas = " | ".join(f"{area_under_curve(values, good):.2f}" for values in bad)
        caught = ", ".join(f"{(values < threshold).mean():.0%}" for values in bad)
        click.echo(f"| {title} | {areas} | {threshold:.3f} | {caught} |")


if __name__ == "__main__":
    main()
