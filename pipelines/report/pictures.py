"""Finding the pixels behind a store's records."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from captioner.data.caption_files import CaptionedImage
from extract.archives import ArchiveError, MemberReader
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike
from extract.images import FoundImage, ImageError, find_images, load_image
from extract.store import FeatureStore, KeyMatcher, Origin
from extract.store.matching import as_key
from extract.store.origins import locate, version_of
from pipelines.pages import thumbnail

logger = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 384

Picture = tuple[str, tuple[int, int]]  # a thumbnail as a data URL, and the original's size


class Pictures:
    """From the folder given, or else from where the store says that they were extracted."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = folder
        found = find_images([folder]) if folder else []
        self._found = {as_key(image.relative): image for image in found}
        self._matcher = KeyMatcher({name: image.path for name, image in self._found.items()})
        self._digests: dict[str, str] = {}  # of those shown
        self.missing: dict[str, str] = {}  # each key's cause
        self.changed: dict[str, None] = {}

    def check(self, store: FeatureStore, images: Mapping[str, CaptionedImage]) -> None:
        if self._folder and not any(self._matches(store, *item) for item in images.items()):
            raise CaptionerError(
                f"{self._folder}: holds none of the split's images, such as {next(iter(images))}"
            )

    def read(self, store: FeatureStore, key: str, image: CaptionedImage) -> Picture | None:
        found, original = self._matches(store, key, image), store.image_path(key)
        place = found[0].place if found else not self._folder and original and locate(original)
        if found[1:] or not place:
            twins = " or ".join(str(twin.path) for twin in found[:2])
            self.missing[key] = f"could be {twins}" if found else "not found"
            return None
        try:
            with closing(MemberReader()) as reader:
                source = place if isinstance(place, Path) else reader.read(place)
            picture = load_image(source, lambda p: (thumbnail(p, _THUMBNAIL_SIDE), p.size))
        except (ArchiveError, ImageError) as error:
            self.missing[key] = getattr(error, "cause", str(error))
            return None
        self._digests[key] = version_of(place).digest
        return picture

    def has_changed(self, key: str, origin: Origin | None) -> bool:
        """Whether the picture shown is another than the one that some features were made from."""
        if changed := bool(origin and self._digests.get(key, origin.digest) != origin.digest):
            self.changed[key] = None
        return changed

    def warn(self) -> None:
        if self.changed:
            logger.warning(
                "%d image(s) have changed since they were extracted (%s), so their captions and "
                "scores are of the earlier pictures; run extract again",
                *(len(self.changed), examples(self.changed)),
            )
        if self.missing:
            logger.warning(
                "%d image(s) are shown as blanks (%s: %s); name their folder with --images",
                *(len(self.missing), *next(iter(self.missing.items()))),
            )

    def _matches(self, store: FeatureStore, key: str, image: CaptionedImage) -> list[FoundImage]:
        """In the folder. The original's folders tell train/001.jpg from val/001.jpg."""
        original = store.image_path(key)
        names = self._matcher.match(as_key(original.as_posix()) if original else image.name)
        return [self._found[name] for name in names or self._matcher.match(key, image.image_id)]
