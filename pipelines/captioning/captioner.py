"""Images to captions: the one loop, on any engine. Importing this imports no torch."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
from PIL.Image import Image

from captioner.runs.folder import RunPaths
from extract.archives import MemberReader
from extract.base.ahead import read_ahead
from extract.base.errors import SettingsError
from extract.images import FoundImage, ImageError
from pipelines.captioning.caption import Caption
from pipelines.captioning.engines.interface import Engine, EngineOptions, ImageSource, Keep, Pending
from pipelines.captioning.loading import open_engine

LOADER_THREADS = 4


class Captioned(NamedTuple):
    caption: Caption
    image: Pending


class Captioner:
    """A run, an ensemble of runs or a bundle, loaded once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @classmethod
    def load(cls, run: RunPaths | None = None, **options: Unpack[EngineOptions]) -> "Captioner":
        """`run` is by default `everyday`.

        Outside code runs only if it is installed or named here: a model's by `model_file`, and an
        extractor's by `VIEW.extractor` among the `settings`.
        """
        engine = open_engine(run, None, **options)
        engine.load(options.get("device", "auto"))
        return cls(engine)

    def caption(self, image: ImageSource, *, attention: bool = False) -> Caption:
        return next(self.caption_all([image], attention=attention))

    def caption_all(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        attention: bool = False,
        on_error: Callable[[ImageError], Any] | None = None,
    ) -> Iterator[Caption]:
        """Captions in order, computed in batches.

        An unusable image raises in its turn. With `on_error`, what that returns takes its place,
        so that the results still pair up with the images.
        """
        is_array = isinstance(images, np.ndarray) and images.dtype.kind in "biuf"
        if is_array or isinstance(images, str | bytes) or not isinstance(images, Iterable):
            images = [cast(ImageSource, images)]
        for outcome in self.outcomes(images, attention=attention):
            if isinstance(outcome, Captioned):
                yield outcome.caption
            elif on_error:
                yield on_error(outcome)
            else:
                raise outcome

    def outcomes(
        self,
        images: Iterable[ImageSource | FoundImage],
        *,
        attention: bool = False,
        keep: Keep | None = None,
        reader: MemberReader | None = None,
    ) -> Iterator[Captioned | ImageError]:
        """One for each image. A `reader` that several calls share goes through an archive once."""
        if attention and not self.engine.has_attention:
            raise SettingsError(f"{self.engine.models[0]} has no attention to show")
        batch: list[Pending | ImageError] = []
        size, usable = self.engine.batch_size, 0
        with closing(MemberReader()) as own:
            readings = self._readings(images, keep, reader or own)
            for _, reading in read_ahead(lambda read: read(), readings, LOADER_THREADS, size):
                batch.append(image := reading.result())
                usable += isinstance(image, Pending)
                if usable in (0, size):
                    yield from self._caption_batch(batch, attention)
                    batch, usable = [], 0
        yield from self._caption_batch(batch, attention)
        self.engine.report()

    def _readings(
        self, images: Iterable[ImageSource | FoundImage], keep: Keep | None, reader: MemberReader
    ) -> Iterator[Callable[[], Pending | ImageError]]:
        """For each image, what is left for a thread to do."""

        def read(image: Any, name: str) -> Pending | ImageError:
            try:
                return self.engine.read(image, name, keep)
            except ImageError as error:
                return error

        for number, image in enumerate(images, 1):
            if isinstance(image, FoundImage):
                yield partial(read, image.contents(reader), str(image.path))
            elif isinstance(image, str | os.PathLike):
                yield partial(read, image, os.fspath(image))
            elif isinstance(image, Image):  # Its owner may close it, or seek, before the next.
                yield partial(lambda done: done, read(image, f"image {number}"))
            else:
                yield partial(read, image, f"image {number}")

    def _caption_batch(
        self, batch: list[Pending | ImageError], attention: bool
    ) -> list[Captioned | ImageError]:
        usable = [image for image in batch if isinstance(image, Pending)]
        captions = iter(self.engine.captions(usable, attention) if usable else ())
        return [Captioned(next(captions), i) if isinstance(i, Pending) else i for i in batch]
