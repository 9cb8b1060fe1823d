"""A metric or a reward in a Python file that the caller names."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from extract.base.errors import CaptionerError
from extract.base.paths import PathLike
from extract.base.plugins import failure_in, load_file


class OutsideFunction:
    """A file's function that gives a number for each of some captions."""

    def __init__(self, file: PathLike, name: str) -> None:
        self.path, self._name = Path(file).expanduser().resolve(), name
        self.module = load_file(self.path).module
        self._function: Any = getattr(self.module, name, None)
        if not callable(self._function):
            raise CaptionerError(f"{self.path}: must define a function called `{name}`")

    def __call__(self, count: int, *arguments: object) -> list[float]:
        try:
            found = self._function(*arguments)
            found = [*found] if isinstance(found, Iterator) else found  # Its code runs only now.
        except Exception as error:  # Somebody else's code may raise anything.
            raise failure_in(self.path, error) from error
        wanted = f"{self.path}: `{self._name}` must give {count} finite numbers, one a caption"
        try:
            numbers = [*map(float, found)]
        except (TypeError, ValueError) as error:
            raise CaptionerError(f"{wanted} ({error})") from error
        if len(numbers) != count or not all(map(math.isfinite, numbers)):
            finite = sum(map(math.isfinite, numbers))
            raise CaptionerError(f"{wanted}, and gave {len(numbers)}, of which {finite} are finite")
        return numbers


class OutsideMetric(Metric):
    """The mean of a file's `metric(captions, images)`. Its key is the file's name."""

    def __init__(self, file: PathLike) -> None:
        self._function = OutsideFunction(file, "metric")
        self.name, self.inputs = os.fspath(file), [self._function.path]
        self.needs_references = getattr(self._function.module, "needs_references", True)

    def prepare(self, scored: ImageSet) -> Scorer:
        key, images = Path(self.name).name, {image.image_id: image for image in scored.images}

        def score(captions: NBest) -> Scores:
            best = [texts[0] for texts in captions.values()]
            values = self._function(len(best), best, [images[image] for image in captions])
            per_image = {image: {key: value} for image, value in zip(captions, values, strict=True)}
            return Scores({key: math.fsum(values) / len(values)}, per_image)

        return score
