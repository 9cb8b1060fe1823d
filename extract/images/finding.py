"""Walking folders and archives for images."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from extract.archives import Member, is_archive, list_images, shards_among
from extract.base.bulk import collector_paused
from extract.base.errors import ExtractError, examples
from extract.base.paths import is_image_name
from extract.base.progress import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundImage:
    folder: Path  # absolute: the folder given, or a lone file's parent
    relative: str  # with "/", spelt as on disk; `0.tar/a.jpg` inside an archive
    given: Path  # as the user would write it
    member: Member | None = None  # where it is in its archive

    @property
    def path(self) -> Path:
        return self.folder / self.relative

    @property
    def place(self) -> Path | Member:
        """Where its bytes are."""
        return self.member or self.path


@collector_paused()
def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[FoundImage]:
    """The files named and the images in the folders and archives named, in order, each once."""
    found: dict[Path, FoundImage] = {}
    for image in each_image(paths):
        found.setdefault(image.path, image)
    return list(found.values())


def each_image(paths: Iterable[str | os.PathLike[str]]) -> Iterator[FoundImage]:
    """The same, holding no more than one folder's names; but a file named twice comes twice."""
    given, count = [Path(path) for path in paths], 0
    images: Iterable[FoundImage]
    for path in given:
        if path.is_dir():
            images = _in_folder(path)
        elif path.is_file() and is_archive(path.name):
            images = _in_archives(path.parent, [path.name])
        elif path.exists():
            images = [FoundImage(path.parent.resolve(), path.name, path)]
        else:
            raise ExtractError(f"{path}: no such file or folder")
        for image in images:
            count += 1
            yield image
    if not count:
        raise ExtractError(f"{', '.join(map(str, given))}: no image files found")


def _in_folder(path: Path) -> Iterable[FoundImage]:
    """Its image files, or else its shards: an archive beside images is often those again."""
    folder = path.resolve()
    names = list(_walk(folder))
    files = [name for name in names if not is_archive(name)]
    shards = [name for name in shards_among(names) if not name.endswith("metadata.parquet")]
    if not any(map(is_image_name, files)):
        return chain((FoundImage(folder, n, path / n) for n in files), _in_archives(path, shards))
    if shards:
        logger.warning(
            "%s: holds image files, so its %d archive(s) are passed over (%s); name any to be read",
            *(path, len(shards), examples(shards)),
        )
    return (FoundImage(folder, name, path / name) for name in files)


def _in_archives(path: Path, names: list[str]) -> Iterator[FoundImage]:
    folder = path.resolve()
    for name in counted(names, "Listing the images", unit="archives"):
        if not (members := list_images(folder / name)):
            logger.warning("%s: holds no images", path / name)
        for member in members:
            yield FoundImage(folder, f"{name}/{member.name}", path / name / member.name, member)


def _walk(root: Path) -> Iterator[str]:
    """Follows links, but into no folder twice and none above the root. Hidden names are left."""
    visited = {_identity(parent) for parent in root.parents}
    folders = [root]
    linked_folders: list[Path] = []
    while folders or linked_folders:
        # Links wait till last, so that an image is known by its real name where it has one.
        folder = folders.pop() if folders else linked_folders.pop()
        if folder != root and _identity(folder) in visited:
            continue
        visited.add(_identity(folder))
        try:
            children = sorted(folder.iterdir(), key=lambda child: child.name)
        except OSError:
            if folder == root:
                raise
            yield folder.relative_to(root).as_posix()  # to be listed with the unreadable images
            continue
        subfolders = []
        for child in (child for child in children if not child.name.startswith(".")):
            if os.path.isdir(child):  # noqa: PTH112 (never raises)
                subfolders.append(child)
            elif is_image_name(child.name) or is_archive(child.name):
                yield child.relative_to(root).as_posix()
        for child in reversed(subfolders):
            (linked_folders if child.is_symlink() else folders).append(child)


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
