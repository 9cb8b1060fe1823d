"""Reading a caption file or folder, and saying what was taken from it."""

import hashlib
import logging
from collections import Counter
from pathlib import Path

from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.contents import CaptionFile, Columns
from captioner.data.caption_files.folders import caption_files_in, read_folder
from captioner.data.caption_files.shapes import read_file, webdataset
from captioner.data.caption_files.source import Source
from captioner.data.caption_files.splits import by_lists
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError
from extract.base.paths import PathLike, sha256_of
from extract.base.progress import activity

logger = logging.getLogger(__name__)


def read_captions(
    path: PathLike, *, image_column: str | None = None, caption_column: str | None = None
) -> CaptionFile:
    """Read captions in any shape that docs/caption-files.md lists.

    Columns are found by their headings and contents. Where that leaves a doubt, it is an error
    that lists the candidates, and `image_column` or `caption_column` settles it.
    """
    return read_source(Collector(Path(path), Columns(image_column, caption_column)))


@collector_paused()
def read_source(into: Collector) -> CaptionFile:
    path = into.path
    with activity(f"Reading {path.name}"):
        try:
            file_format = read_folder(path, into) if path.is_dir() else read_file(path, into)
        except RecursionError as error:
            raise CaptionerError(f"{into.path}: the JSON is nested too deeply") from error
    images = into.images.values()
    if not into.results and not any(image.split for image in images):
        folder = path if path.is_dir() else path.parent
        listed = by_lists(folder) or by_lists(path.resolve().parent if path.is_file() else folder)
        for image in images if listed else ():
            image.split = listed.get(image.name.rpartition("/")[2])
    file = CaptionFile(path, file_format, into.finish(), into.columns)
    logger.info("%s", _summary(file))
    return file


def source_digest(path: Path) -> str:
    """By which a run knows its captions again, wherever they have moved.

    A folder's covers the files that hold captions, and nothing else that is kept there.
    """
    if not path.is_dir():
        return webdataset.digest(path) if webdataset.recognises(Source(path)) else sha256_of(path)
    with activity(f"Reading {path.name}"):
        listing = [(name, source_digest(path / name)) for name in caption_files_in(path)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _summary(file: CaptionFile) -> str:
    columns = ", ".join(f"{role} from {name!r}" for role, name in file.columns.items())
    captions = sum(len(image.captions) for image in file.images)
    counts = Counter(image.split for image in file.images if image.split)
    splits = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    images = f"{len(file.images):,} images" + (f" ({splits})" if splits else "")
    return f"{file.path}: read as {file.format}, {columns}: {captions:,} captions of {images}"
