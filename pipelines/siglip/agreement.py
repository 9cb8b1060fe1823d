"""How well captions fit their images in SigLIP's eyes (Zhai et al. 2023), without references."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL.Image import Image

from captioner.data.caption_files import CaptionedImage
from captioner.data.matching import ImagePaths
from captioner.devices import pick_device
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from captioner.text.languages import is_english
from extract.archives.members import Member
from extract.archives.reading import sources_of
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.base.threads import read_ahead
from extract.extractor import Extractor
from extract.images.decoding import load_image
from extract.images.finding import find_images
from extract.networks.hub import Repository
from extract.networks.text_tower import TextTower, unit_length
from extract.settings import DEFAULT_BATCH_SIZES
from extract.spec import ExtractorSpec
from extract.store import FeatureStore, KeyMatcher, ViewInfo
from extract.store.matching import as_key

KEY = "SigLIP"
_VIEW = "siglip"
_READERS = 2

Picture = Path | Member


class Siglip(Metric):
    """The cosine between SigLIP's vectors of a caption and of its image.

    An image's vector is the store's, if that has one from this very model. Otherwise it is made
    from the picture, which is in the folder `images`, or else where the store extracted it from.
    """

    name, default_model = "siglip", "google/siglip-base-patch16-224"

    def __init__(
        self, images: PathLike | None = None, *, model: PathLike | None = None, device: str = "auto"
    ) -> None:
        self.inputs = [Path(images)] if images else []
        self._model, self._device = os.fspath(model or self.default_model), pick_device(device)
        self._encoded: dict[Picture, Any] = {}  # kept, since `compare` asks once for each system

    def check(self, language: str) -> None:
        if self._model == self.default_model and not is_english(language):
            raise SettingsError(
                f"{self._model} knows English only, and the language is {language}; "
                f"name a multilingual one with --{self.name}-model"
            )

    def prepare(self, scored: ImageSet) -> Scorer:
        vectors, stored = self._image_vectors(scored)
        weights = self._spec.views[_VIEW].identity["weights"]
        about = {"siglip_model": self._model, "siglip_weights": weights, "siglip_stored": stored}
        return partial(_score, self._text_tower, vectors, about)

    def _image_vectors(self, scored: ImageSet) -> tuple[dict[Any, Any], int]:
        """At unit length, and how many of them were in the store."""
        if not (scored.features or self.inputs):
            raise SettingsError(f"{self.name} needs the images: give --images, or --features STORE")
        store = FeatureStore(scored.features) if scored.features else None
        keys = _match(ImagePaths(store), scored.images) if store is not None else {}
        if self._text_tower.is_clip and self.name == "siglip":
            raise SettingsError(f"{self._model}: is no SigLIP; score with --metrics clip")
        stored = self._stored_vectors(store, keys) if store is not None else {}
        vectors = dict(stored)
        if rest := [image for image in scored.images if image.image_id not in stored]:
            vectors |= self._encode(self._locate(rest, store, keys))
        return {image: unit_length(vector) for image, vector in vectors.items()}, len(stored)

    @cached_property
    def _repository(self) -> Repository:
        return Repository.at(self._model, "")

    @cached_property
    def _text_tower(self) -> TextTower:
        return TextTower(self._repository, self._device)

    @cached_property
    def _spec(self) -> ExtractorSpec:
        changes = {_VIEW: {"backbone": self._model, "side": 1}}
        return ExtractorSpec.resolve([_VIEW], changes, preset=None, device=self._device.type)

    def _stored_vectors(self, store: FeatureStore, keys: Mapping[Any, str]) -> dict[Any, Any]:
        ours = _pooled_identity(self._spec.views[_VIEW])
        views = [name for name, info in store.views.items() if _pooled_identity(info) == ours]
        return {
            image: store.read_view(key, view).pooled
            for view in views
            for image, key in counted(keys.items(), f"Reading the vectors of {view}")
            if key in store.entries(view)
        }

    def _locate(
        self, images: Sequence[CaptionedImage], store: FeatureStore | None, keys: Mapping[Any, str]
    ) -> dict[Any, Picture]:
        if self.inputs:
            found = {as_key(image.relative): image for image in find_images(self.inputs)}
            names = _match({name: image.path for name, image in found.items()}, images)
            paths = {image: found[name].place for image, name in names.items()}
            cause = f"{self.inputs[0]}: has no picture, or no single one,"
        else:
            assert store is not None
            originals = {i.image_id: store.original(keys.get(i.image_id, "")) for i in images}
            paths = {image: path for image, path in originals.items() if path}
            cause = f"{store.path}: has no vector from {self._model}, and no unchanged picture,"
        if lacking := [image.name for image in images if image.image_id not in paths]:
            raise CaptionerError(
                f"{cause} for {len(lacking):,} image(s) ({examples(lacking)}); "
                "name their folder with --images"
            )
        return paths

    def _encode(self, pictures: Mapping[Any, Picture]) -> dict[Any, Any]:
        if new := sorted({*pictures.values()} - self._encoded.keys(), key=_place):
            (prepare, run), size = self._image_tower(), DEFAULT_BATCH_SIZES[self._device.type]
            prepared = counted(_read(new, prepare, size), "Encoding the images", len(new))
            vectors = []
            while batch := [*islice(prepared, size)]:
                vectors += [*run(batch)]
            self._encoded.update(zip(new, vectors, strict=True))
        return {image: self._encoded[picture] for image, picture in pictures.items()}

    def _image_tower(self) -> tuple[Callable[[Image], Any], Callable[[Sequence[Any]], Any]]:
        """What prepares a picture, and what gives a batch of those their vectors."""
        extractor = Extractor(self._spec, self._device)
        extractor.load(_VIEW)
        return partial(extractor.prepare, _VIEW), lambda batch: [
            record.pooled
            for record in extractor.run(_VIEW, {str(n): p for n, p in enumerate(batch)})
        ]


def _read(
    pictures: Sequence[Picture], prepare: Callable[[Image], Any], ahead: int
) -> Iterator[Any]:
    names = (str(p if isinstance(p, Path) else p.archive.path / p.name) for p in pictures)
    named = zip(sources_of(pictures), names, strict=True)
    reading = read_ahead(lambda its: load_image(its[0], prepare, its[1]), named, _READERS, ahead)
    return (decoding.result() for _, decoding in reading)


def _place(picture: Picture) -> tuple[Path, int]:
    """An archive is best read from its start to its end."""
    return (picture, 0) if isinstance(picture, Path) else (picture.archive.path, picture.position)


def _score(
    tower: TextTower, vectors: Mapping[Any, Any], about: dict[str, Any], captions: NBest
) -> Scores:
    texts = unit_length(tower([best for best, *_ in captions.values()]))  # [images, width]
    rows = {i: {KEY: float(text @ vectors[i])} for i, text in zip(captions, texts, strict=True)}
    return Scores({KEY: fmean(row[KEY] for row in rows.values())}, rows, summary=about)


def _pooled_identity(view: ViewInfo) -> dict[str, Any]:
    """The grid's side is the one setting that the pooled vector does not depend on."""
    return view.as_read_back().identity | {"side": None}


def _match(paths: Mapping[str, Path | None], images: Sequence[CaptionedImage]) -> dict[Any, str]:
    matcher = KeyMatcher(paths)
    found = {image.image_id: matcher.match(image.name, image.image_id) for image in images}
    return {image: keys[0] for image, keys in found.items() if len(keys) == 1}
