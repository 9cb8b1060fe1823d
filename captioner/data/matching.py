"""Finding each captioned image in a store."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from captioner.data.caption_files import CaptionedImage
from extract.archives.members import split_path
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, examples
from extract.store import FeatureStore, KeyMatcher
from extract.store.matching import as_key

logger = logging.getLogger(__name__)


@collector_paused()
def find_features(
    images: Sequence[CaptionedImage],
    store: FeatureStore,
    views: Sequence[str],
    source: Path,
    *,
    skip_missing: bool = False,
) -> dict[str, CaptionedImage]:
    """The images by their keys in the store. Every one must have every view."""
    for view in views:
        if not store.entries(view):
            raise CaptionerError(
                f"{store.path}: has no {view} features; add them with `extract --views {view}`, "
                "or choose the views with --set model.views"
            )
    matcher = KeyMatcher(ImagePaths(store))
    stored = [store.entries(view) for view in views]
    claims: dict[str, list[CaptionedImage]] = defaultdict(list)
    missing, ambiguous = [], []
    for image in images:
        keys = _keys_of(image, matcher, store, views[0])
        if len(keys) > 1:
            ambiguous.append(f"{image.name} could be {' or '.join(keys[:3])}")
        elif keys and all(keys[0] in entries for entries in stored):
            claims[keys[0]].append(image)
        else:
            missing.append(image.name)
    ambiguous += [
        f"{_with_split_name(rivals[0])} and {_with_split_name(rivals[1])} both match {key}"
        for key, rivals in claims.items()
        if len(rivals) > 1
    ]
    if ambiguous := ambiguous + _namesakes(claims, store, views[0]):
        raise CaptionerError(
            f"{source}: {len(ambiguous)} name(s) are ambiguous in {store.path} "
            f"({examples(ambiguous)}); give each image once, with its folder"
        )
    if missing:
        message = (
            f"{source}: {len(missing)} of {len(images)} images have no {' and '.join(views)} "
            f"features in {store.path} ({examples(missing)})"
        )
        if stale := sum(len(store.stale.get(view, ())) for view in views):
            message += f"; {stale} record(s) there are of an image that has since changed"
        if not claims:
            raise CaptionerError(f"{message}; the store's keys look like {examples(store)}")
        if not skip_missing:
            raise CaptionerError(f"{message}; extract them, or pass --set data.skip_missing=true")
        logger.warning("%s, and are left out", message)
    return {key: rivals[0] for key, rivals in claims.items()}


class ImagePaths(Mapping[str, Path | None]):
    """Where a store's images were. Most names match without it, so each is made when asked for."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store

    def __getitem__(self, key: str) -> Path | None:
        return self._store.image_path(key)

    def __contains__(self, key: object) -> bool:
        return key in self._store

    def __iter__(self) -> Iterator[str]:
        return iter(self._store)

    def __len__(self) -> int:
        return len(self._store)


def _keys_of(
    image: CaptionedImage, matcher: KeyMatcher, store: FeatureStore, view: str
) -> list[str]:
    """By where it is, if that is known and was extracted, and otherwise by its name."""
    if image.location is None:
        return matcher.match(image.name, image.image_id)
    path, size = image.location
    name = as_key(path) if split_path(path) else image.name
    keys = matcher.at(path) or matcher.match(name, image.image_id)

    def is_another(key: str) -> bool:
        """Shards are made again, and for each split, with other pictures under the same names."""
        origin = entry.origin if (entry := store.entries(view).get(key)) else None
        return bool(origin and split_path(origin.path) and size not in (None, origin.size))

    return [key for key in keys if not is_another(key)]


def _with_split_name(image: CaptionedImage) -> str:
    return f"{image.name} of the {image.split} split" if image.split else image.name


def _namesakes(
    claims: Mapping[str, list[CaptionedImage]], store: FeatureStore, view: str
) -> list[str]:
    """The key 001.jpg may be train's, where the name meant what is stored as val/001.jpg."""
    unclaimed = (entry for entry in store.entries(view).values() if entry.key not in claims)
    rivals = {entry.origin.path: entry.key for entry in unclaimed if entry.origin}
    return [
        f"{key} could be {store.image_path(key)} or {store.image_path(rivals[key])}"
        for key, [image, *_] in claims.items()
        if key in rivals and image.name == key
        if not (image.location and Path(image.location.path) == store.image_path(key))
    ]
