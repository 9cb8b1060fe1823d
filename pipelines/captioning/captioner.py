"""Images to captions: the one loop, on any engine. Importing this imports no torch."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np

from captioner.decoding.steering import Steering
from captioner.runs.folder import DEFAULT_RUN, RunPaths, locate_run, run_paths
from extract.base.errors import SettingsError
from extract.base.settings import flatten
from extract.base.threads import read_ahead
from extract.images.decoding import ImageError
from pipelines.captioning.bundle_manifest import Bundle
from pipelines.captioning.caption import Caption
from pipelines.captioning.engines.interface import (
    Engine,
    EngineOptions,
    ImageSource,
    Keep,
    Pending,
    refuse_prompt,
)
from pipelines.captioning.engines.on_onnx import OnnxEngine
from pipelines.captioning.engines.on_torch import StoreEngine, TorchEngine

Named = tuple[str, Any]  # what messages call an image, and its source
Captioned = tuple[Caption, Pending]

_LOADER_THREADS = 4
_PRETRAINED = "hf:"  # before a name on the Hugging Face hub, or a folder


class Captioner:
    """A run, an ensemble of runs, a bundle or `hf:NAME`, loaded once."""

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

    def caption(self, image: ImageSource, *, attention: bool = False, **steering: Any) -> Caption:
        """`steering` is any of `prefix`, `suffix`, `start_with`, `require` and `ban`."""
        [caption] = self.caption_all([image], attention=attention, **steering)
        return caption

    def caption_all(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        attention: bool = False,
        on_error: Callable[[ImageError], Any] | None = None,
        **steering: Any,
    ) -> Iterator[Caption]:
        """Captions in order, computed in batches.

        An unusable image raises in its turn. With `on_error`, what that returns takes its place,
        so that the results still pair up with the images.
        """
        is_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
        is_one = is_array or isinstance(images, str | bytes) or hasattr(images, "read")
        if is_one or not isinstance(images, Iterable):
            images = [cast(ImageSource, images)]
        named = (
            (os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {n}", image)
            for n, image in enumerate(images, 1)
        )
        for outcome in self.outcomes(named, Steering(**steering), attention):
            if not isinstance(outcome, ImageError):
                yield outcome[0]
            elif on_error:
                yield on_error(outcome)
            else:
                raise outcome

    def outcomes(
        self, images: Iterable[Named], steering: Steering, attention: bool, keep: Keep | None = None
    ) -> Iterator[Captioned | ImageError]:
        """One for each image."""
        if attention and not self.engine.has_attention:
            raise SettingsError(f"{self.engine.models[0]} has no attention to show")

        def read(image: Named | Pending | ImageError) -> Pending | ImageError:
            if isinstance(image, Pending | ImageError):
                return image
            try:
                return self.engine.read(*image, keep)
            except ImageError as error:
                return error

        def captioned(batch: list[Pending | ImageError]) -> list[Captioned | ImageError]:
            usable = [image for image in batch if isinstance(image, Pending)]
            written = self.engine.captions(usable, attention, steering) if usable else ()
            captions = (caption.pasted(steering.prefix, steering.suffix) for caption in written)
            return [(next(captions), i) if isinstance(i, Pending) else i for i in batch]

        # What is open or in memory is read at once: its owner may close or reuse it for the next.
        lasting = str | os.PathLike | bytes | None
        waiting = (image if isinstance(image[1], lasting) else read(image) for image in images)
        batch: list[Pending | ImageError] = []
        size, usable = self.engine.batch_size, 0
        for _, reading in read_ahead(read, waiting, _LOADER_THREADS, size):
            batch.append(image := reading.result())
            usable += isinstance(image, Pending)
            if usable in (0, size):
                yield from captioned(batch)
                batch, usable = [], 0
        yield from captioned(batch)
        self.engine.report()


def open_engine(
    run: RunPaths | None, store: Path | None = None, **options: Unpack[EngineOptions]
) -> Engine:
    """The one way to an engine, not yet loaded. With a `store`, it captions that one's keys."""
    if unknown := options.keys() - EngineOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    runs = chosen_runs(run)
    options["settings"] = flatten(options.get("settings") or {})
    for name in filter(_is_pretrained, runs):
        if store or len(runs) > 1:
            raise SettingsError(f"{name}: captions pictures, and takes no store or other --run")
        from pipelines.captioning.engines.on_transformers import TransformersEngine

        return TransformersEngine(str(name).removeprefix(_PRETRAINED), options)
    refuse_prompt(options.pop("prompt", None))
    for bundle in map(Bundle.at, runs):
        if bundle and bundle.graphs:
            if store or len(runs) > 1:
                raise SettingsError(f"{bundle.path}: an ONNX bundle takes no store or other --run")
            return OnnxEngine(bundle, options)
    return StoreEngine(runs, options, store) if store else TorchEngine(runs, options)


def chosen_runs(run: RunPaths | None) -> list[Path]:
    """The folders that a call means."""
    return [*map(locate_run, run_paths(DEFAULT_RUN if run is None else run))]


def reads_pictures(run: Path) -> bool:
    """Whether it takes nothing else, where a run also takes a store's features."""
    return _is_pretrained(run) or bool((bundle := Bundle.at(run)) and bundle.graphs)


def _is_pretrained(run: Path) -> bool:
    return str(run).startswith(_PRETRAINED)
