"""The JPEGs to extract: the user's, or made-up ones of COCO's size."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.contestant import Setup


def photographs(setup: Setup) -> list[Path]:
    """`setup.image_count` files, alone in a folder."""
    folder = Path(setup.scratch) / "photographs"
    paths = [folder / f"{number}.jpg" for number in range(setup.image_count)]
    if folder.exists():
        return paths
    folder.mkdir()
    given = sorted(Path(setup.images).glob("*.jpg")) if setup.images else []
    if setup.images and not given:
        sys.exit(f"{setup.images}: holds no .jpg file")
    for number, path in enumerate(paths):
        if given:
            path.write_bytes(given[number % len(given)].read_bytes())
        else:
            blots = np.random.default_rng(number).integers(0, 256, (60, 80, 3), np.uint8)
            Image.fromarray(blots).resize((640, 480)).save(path, quality=90)
    return paths
