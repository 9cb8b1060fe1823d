"""Raw images to captions. Importing this imports no torch."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from PIL.Image import Image

from captioner.runs.bundled import DEFAULT_RUN, NOTICES, bundled_name, locate_run
from captioner.runs.folder import ModelFiles, RunPaths, run_paths
from extract.archives import MemberReader
from extract.base.ahead import read_ahead
from extract.base.bulk import collector_paused
from extract.base.errors import SettingsError
from extract.base.paths import PathLike
from extract.base.settings import flatten
from extract.images import FoundImage, ImageError, load_image
from pipelines.captioning.attention import Attention
from pipelines.captioning.bundle_manifest import Bundle, exported_among
from pipelines.captioning.caption import Candidate, Caption
from pipelines.captioning.engines.interface import Engine, Pending

if TYPE_CHECKING:
    from captioner.evaluation.predictor import Predictor
    from extract.extractor import Extractor
    from pipelines.captioning.engines.on_torch import TorchEngine

__all__ = ["Attention", "Candidate", "Caption", "Captioned", "Captioner", "read_source"]

logger = logging.getLogger(__name__)

ImageSource = str | os.PathLike[str] | bytes | Image | FoundImage  # bytes are a file's content
Kept = TypeVar("Kept")

LOADER_THREADS = 4


class Captioned(NamedTuple):
    caption: Caption
    size: tuple[int, int]  # width and height of the upright picture
    kept: Any


class _Waiting(NamedTuple):
    image: Pending
    kept: Any


class Captioner:
    """A run (or an ensemble of runs) and its extractor, loaded once."""

    def __init__(self, predictor: "Predictor", extractor: "Extractor") -> None:
        from pipelines.captioning.engines.on_torch import TorchEngine

        self._use(TorchEngine(predictor, extractor))

    def _use(self, engine: Engine) -> None:
        self.engine, self.batch_size = engine, engine.about.batch_size

    @property
    def predictor(self) -> "Predictor":
        """An ONNX bundle has none."""
        return cast("TorchEngine", self.engine).predictor

    @predictor.setter
    def predictor(self, predictor: "Predictor") -> None:
        cast("TorchEngine", self.engine).predictor = predictor

    @classmethod
    @collector_paused()  # It would walk torch's objects again and again as they are imported.
    def load(
        cls,
        run: RunPaths | None = None,
        *,
        stage: str | None = None,
        device: str = "auto",
        preset: str | None = None,
        settings: Mapping[str, Any] | None = None,
        model_file: ModelFiles = None,
        relations: PathLike | None = None,
    ) -> "Captioner":
        """`settings` takes `decode.*` keys, and `VIEW.*` keys for each view's extractor.

        `run` is by default `everyday`.
        `preset` names the extractor of features that were imported. Outside code runs only if it is
        installed or named here: a model's by `model_file`, an extractor's by `VIEW.extractor`.
        `relations` is for a model with a semantic graph, and must list each image by its file name.
        """
        changes = flatten(settings or {})
        paths = chosen_runs(run)
        if exported := exported_among(paths):
            from pipelines.captioning.engines.on_onnx import OnnxEngine

            unfit = {
                "another --run": len(paths) > 1,
                "--preset": preset,
                "--model": model_file,
                "--relations": relations,
            }
            if extra := next((name for name, given in unfit.items() if given), None):
                raise SettingsError(f"{exported.path}: is an ONNX bundle, and cannot take {extra}")
            captioner = cls.__new__(cls)
            captioner._use(OnnxEngine(exported, stage=stage, device=device, settings=changes))
            return captioner

        from captioner.evaluation.predictor import Predictor
        from extract.extractor import Extractor
        from pipelines.captioning.engines.on_torch import rebuild_extractor

        decoding, for_extractor = split_settings(changes)
        predictor = Predictor.load(
            paths,
            stage=stage,
            device=device,
            settings=decoding,
            model_file=model_file,
            relations=relations,
        )
        for name in filter(None, map(bundled_name, paths)):
            logger.warning(NOTICES[name])
        for bundle in filter(None, map(Bundle.at, paths)):
            for_extractor = bundle.extractor_settings() | for_extractor
        spec = rebuild_extractor(predictor, preset, for_extractor)
        return cls(predictor, Extractor(spec, predictor.device))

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
        if isinstance(images, str | os.PathLike | bytes | Image | FoundImage):
            images = [images]
        for outcome in self.outcomes(images, attention=attention):
            if isinstance(outcome, Captioned):
                yield outcome.caption
            elif on_error:
                yield on_error(outcome)
            else:
                raise outcome

    def outcomes(
        self,
        images: Iterable[ImageSource],
        *,
        attention: bool = False,
        keep: Callable[[Image], Any] | None = None,
        reader: MemberReader | None = None,
    ) -> Iterator[Captioned | ImageError]:
        """One for each image. `keep` makes something small of a picture before it is let go.

        A `reader` that several calls share goes through an archive once.
        """
        batch: list[_Waiting | ImageError] = []
        usable = 0
        for loaded in self._load_ahead(images, keep, reader):
            batch.append(loaded)
            usable += isinstance(loaded, _Waiting)
            if usable in (0, self.batch_size):
                yield from self._finish(batch, attention)
                batch, usable = [], 0
        yield from self._finish(batch, attention)
        self.engine.report()

    def _load_ahead(
        self,
        images: Iterable[ImageSource],
        keep: Callable[[Image], Any] | None,
        shared: MemberReader | None,
    ) -> Iterator[_Waiting | ImageError]:
        def load(image: ImageSource, name: str) -> _Waiting | ImageError:
            def shrink(picture: Image) -> _Waiting:
                pending = Pending(name, self.engine.prepare(picture), picture.size)
                return _Waiting(pending, keep(picture) if keep else None)

            try:
                return read_source(image, shrink, name)
            except ImageError as error:
                return error

        def jobs(reader: MemberReader) -> Iterator[Any]:
            for number, image in enumerate(images, 1):
                if isinstance(image, FoundImage):
                    name, image = str(image.path), image.contents(reader)
                elif isinstance(image, bytes | Image):
                    name = f"image {number}"
                else:
                    name = str(Path(image))
                # An open picture is read at once: its owner may close it, or seek, before the next.
                yield load(image, name) if isinstance(image, Image) else partial(load, image, name)

        with nullcontext(shared) if shared else closing(MemberReader()) as reader:
            for _, loading in read_ahead(
                lambda j: j() if callable(j) else j, jobs(reader), LOADER_THREADS, self.batch_size
            ):
                yield loading.result()

    def _finish(
        self, batch: Sequence[_Waiting | ImageError], attention: bool
    ) -> Iterator[Captioned | ImageError]:
        images = [w.image for w in batch if isinstance(w, _Waiting)]
        captions = iter(self.engine.captions(images, attention) if images else ())
        for w in batch:
            yield Captioned(next(captions), w.image.size, w.kept) if isinstance(w, _Waiting) else w


def chosen_runs(run: RunPaths | None) -> list[Path]:
    """The folders that a call means."""
    return [*map(locate_run, run_paths(DEFAULT_RUN if run is None else run))]


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of decoding, and those of the extractor. All are by dotted key."""
    for_extractor = {
        key: value
        for key, value in settings.items()
        if key == "precision" or key.rpartition(".")[0] not in ("", "decode", "store")
    }
    return {k: v for k, v in settings.items() if k not in for_extractor}, for_extractor


def read_source(image: ImageSource, prepare: Callable[[Image], Kept], name: str = "") -> Kept:
    if isinstance(image, FoundImage):
        with closing(MemberReader()) as reader:
            name, image = name or str(image.path), image.contents(reader)
    return load_image(Path(image) if isinstance(image, str | os.PathLike) else image, prepare, name)
