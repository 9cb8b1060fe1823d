"""Scenes of coloured shapes, and their captions."""

import itertools
import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

COLOURS = {
    "red": (215, 35, 35),
    "green": (35, 160, 60),
    "blue": (40, 80, 215),
    "yellow": (240, 205, 25),
}
SHAPES = ("circle", "square", "triangle", "star")

_SIDE = 224
_SMOOTHING = 3  # drawn this much larger, then reduced

Thing = tuple[str, str]  # colour, shape


@dataclass(frozen=True)
class Scene:
    things: tuple[Thing, ...]
    image: Image.Image

    def captions(self) -> list[str]:
        """One for each order of the things."""
        phrases = [f"a {colour} {shape}" for colour, shape in self.things]
        if len(phrases) == 1:
            return [f"{phrases[0]} on its own"]
        return [" next to ".join(order) for order in itertools.permutations(phrases)]

    def is_described_by(self, caption: str) -> bool:
        """Whether it names these things, each in its colour, and no others."""
        pairs = itertools.pairwise(caption.split())
        return sorted(pair for pair in pairs if pair[1] in SHAPES) == sorted(self.things)


def draw_scene(seed: int) -> Scene:
    generator = random.Random(seed)
    count = 1 if generator.random() < 0.25 else 2
    things = tuple(generator.sample(list(itertools.product(COLOURS, SHAPES)), count))
    side = _SIDE * _SMOOTHING
    image = Image.new("RGB", (side, side), (generator.randint(215, 250),) * 3)
    stacked = generator.random() < 0.5
    for place, (colour, shape) in enumerate(things):
        radius = generator.uniform(0.16, 0.22) * side
        along = generator.uniform(
            place * side / count + radius, (place + 1) * side / count - radius
        )
        across = generator.uniform(radius, side - radius)
        centre = (across, along) if stacked else (along, across)
        outline = _outline(shape, centre, radius, generator.uniform(-0.2, 0.2))
        ImageDraw.Draw(image).polygon(outline, fill=COLOURS[colour])
    return Scene(things, image.reduce(_SMOOTHING))


def _outline(
    shape: str, centre: tuple[float, float], radius: float, tilt: float
) -> list[tuple[float, float]]:
    reaches = {
        "circle": [0.85] * 90,
        "square": [1.0] * 4,
        "triangle": [1.0] * 3,
        "star": [1, 0.42] * 5,
    }
    start = tilt + (math.pi / 4 if shape == "square" else 0)
    angles = [start + 2 * math.pi * n / len(reaches[shape]) for n in range(len(reaches[shape]))]
    return [
        (centre[0] + radius * reach * math.sin(angle), centre[1] - radius * reach * math.cos(angle))
        for reach, angle in zip(reaches[shape], angles, strict=True)
    ]
