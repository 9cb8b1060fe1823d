"""The images in files, folders and archives."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from extract.archives.members import ArchiveError, Member, is_archive
from extract.archives.reading import MemberReader, list_images
from extract.base.bulk import collector_paused
from extract.base.errors import ExtractError
from extract.base.paths import PathLike, as_paths, is_image_name
from extract.base.progress import counted
from extract.base.walking import walk, why_unusable
from extract.images.decoding import ImageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundImage:
    folder: Path  # absolute: the folder given, or a lone file's parent
    relative: str  # with "/", spelt as on disk; `0.tar/a.jpg` inside an archive
    given: Path  # as the user would write it
    member: Member | None = None  # where it is in its archive
    fault: str = ""  # why it is left out unread, though it looks like a picture

    @property
    def path(self) -> Path:
        return self.folder / self.relative

    @property
    def place(self) -> Path | Member:
        """Where its bytes are."""
        return self.member or self.path

    def contents(self, reader: MemberReader) -> Path | bytes | ImageError:
        """For `load_image`, on any thread. Ask in order, so that an archive is read in one pass."""
        if self.fault:
            return ImageError(str(self.given), self.fault)
        return reader.read(self.member) if self.member else self.path


@collector_paused()
def find_images(
    paths: PathLike | Iterable[PathLike], left_out: dict[Path, str] | None = None
) -> list[FoundImage]:
    """The usable images, in order, each once. `left_out` is told of the others."""
    found: dict[Path, FoundImage] = {}
    for image in each_image(paths):
        if not image.fault:
            found.setdefault(image.path, image)
        elif left_out is not None:
            left_out[image.path] = image.fault
    return list(found.values())


def each_image(paths: PathLike | Iterable[PathLike]) -> Iterator[FoundImage]:
    """All that looks like a picture, holding no more than one folder's names at a time.

    A file that is named twice comes twice.
    """
    given, count = as_paths(paths), 0
    images: Iterable[FoundImage]
    for path in given:
        if path.is_dir():
            images = _in_folder(path)
        elif path.is_file() and is_archive(path.name):
            images = _in_archive(path.parent, path.name)
        elif path.exists():
            images = [_found(path.parent.resolve(), path.parent, path.name)]
        else:
            raise ExtractError(f"{path}: no such file or folder")
        for image in images:
            count += 1
            yield image
    if not count:
        raise ExtractError(f"{', '.join(map(str, given))}: no image files found")


def _in_folder(path: Path) -> Iterator[FoundImage]:
    left_out: dict[str, str] = {}
    folder, names = path.resolve(), list(walk(path, left_out))
    files, archives = list(filter(is_image_name, names)), dict.fromkeys(filter(is_archive, names))
    yield from (FoundImage(folder, name, path / name) for name in files)
    loose = {name.rpartition("/")[2] for name in files} if archives else set()
    for name in counted(archives, "Listing the images", unit="archives") if archives else ():
        # img2dataset puts a Parquet index beside each tar.
        is_index = name.removesuffix(".parquet") + ".tar" in archives
        try:
            images = _in_archive(path, name)
        except ArchiveError as error:
            if not (loose or is_index):
                raise
            if not is_index:
                left_out[name] = str(error).removeprefix(f"{folder / name}: ")
            continue
        if not (images or loose or is_index):
            logger.warning("%s: holds no images", path / name)
        if 2 * sum(image.given.name in loose for image in images) > len(images):
            left_out[name] = f"its {len(images)} pictures seem to lie unpacked here; else name it"
        else:
            yield from images
    yield from (FoundImage(folder, n, path / n, fault=cause) for n, cause in left_out.items())


def _in_archive(path: Path, name: str) -> list[FoundImage]:
    folder = path.resolve()
    return [_found(folder, path, f"{name}/{m.name}", m) for m in list_images(folder / name)]


def _found(folder: Path, given: Path, name: str, member: Member | None = None) -> FoundImage:
    fault = "holds no picture" if member and not member.size else why_unusable(name)
    return FoundImage(folder, name, given / name, member, fault)
