"""Finding the pixels behind a store's records."""

import io
import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from captioner.data.caption_files import CaptionedImage
from extract.archives import ArchiveError, Member, MemberReader
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike
from extract.images import ImageError, find_images, load_image
from extract.store import FeatureStore, KeyMatcher, Origin
from extract.store.matching import as_key
from extract.store.origins import is_unchanged, locate
from pipelines.pages import thumbnail

logger = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 384


class Picture(NamedTuple):
    thumbnail: str  # a data URL
    width: int  # of the original
    height: int


class Pictures:
    """From the folder given, or else from where the store says that they were extracted."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = folder
        found = find_images([folder]) if folder else []
        self._in_folder = {as_key(image.relative): image.path for image in found}
        self._members = {image.path: image.member for image in found}
        self._candidates: dict[str, list[Path]] = {}
        self.missing: dict[str, str] = {}  # each key's cause
        self.changed: dict[str, None] = {}
        self._shown: dict[str, Path | Member] = {}

    def locate(self, store: FeatureStore, images: Mapping[str, CaptionedImage]) -> None:
        matcher = KeyMatcher(self._in_folder)
        for key, image in images.items():
            original = store.image_path(key)
            if self._folder:
                # The original's folders tell train/001.jpg from val/001.jpg.
                names = matcher.match(as_key(original.as_posix()) if original else image.name)
                names = names or matcher.match(key, image.image_id)
                self._candidates[key] = [self._in_folder[name] for name in names]
            else:
                self._candidates[key] = [original] if original else []
        if self._folder and not any(self._candidates.values()):
            raise CaptionerError(
                f"{self._folder}: holds none of the split's images, such as {next(iter(images))}"
            )

    def read(self, key: str) -> Picture | None:
        found = {path: self._members.get(path) or locate(path) for path in self._candidates[key]}
        images = {path: image for path, image in found.items() if image}
        paths = list(images)
        if len(paths) != 1:
            self.missing[key] = f"could be {paths[0]} or {paths[1]}" if paths else "not found"
            return None
        try:
            picture = _picture(images[paths[0]])
        except ArchiveError as error:
            self.missing[key] = str(error)
            return None
        except ImageError as error:
            self.missing[key] = error.cause
            return None
        self._shown[key] = images[paths[0]]
        return picture

    def has_changed(self, key: str, origin: Origin | None) -> bool:
        """Whether the picture shown is another than the one that some features were made from."""
        path = self._shown.get(key)
        if not (path and origin) or is_unchanged(path, origin):
            return False
        self.changed[key] = None
        return True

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


def _picture(image: Path | Member) -> Picture:
    with closing(MemberReader()) as reader:
        source = image if isinstance(image, Path) else io.BytesIO(reader.read(image))
    return load_image(source, lambda p: Picture(thumbnail(p, _THUMBNAIL_SIDE), *p.size))
