"""Reading a caption file or a folder. A file's format is told by content, never by name."""

import hashlib
import logging
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path, PurePosixPath
from types import ModuleType

from captioner.data.caption_files import CaptionFile, Columns, Split
from captioner.data.caption_files.cells import EntryError, clean_name, split_called
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes import json_records, parquet, sidecars, tables, workbook
from captioner.data.caption_files.source import Source
from extract.archives.members import is_archive, is_parquet
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike, sha256_of
from extract.base.progress import activity, counted
from extract.base.text_files import read_text
from extract.base.walking import walk

logger = logging.getLogger(__name__)

_METADATA = re.compile(r"(.*/)?metadata\.(jsonl|csv|parquet)")
_CAPTION_FILE = re.compile(r".*\.(txt|csv|tsv|jsonl?|xlsx)")
_WORD_BREAK = re.compile(r"[-_. \d]+|(?<=[a-z])(?=[A-Z]|set$)")


def read_captions(
    path: PathLike, *, image_column: str | None = None, caption_column: str | None = None
) -> CaptionFile:
    """Read captions in any shape that docs/reference/caption-files.md lists.

    Columns are found by their headings and contents. Where that leaves a doubt, it is an error
    that lists the candidates, and `image_column` or `caption_column` settles it.
    """
    return read_source(Collector(Path(path), Columns(image_column, caption_column)))


@collector_paused()
def read_source(into: Collector) -> CaptionFile:
    path = into.path
    with activity(f"Reading {path.name}"):
        try:
            file_format = _read_folder(path, into) if path.is_dir() else _read_file(path, into)
        except RecursionError as error:
            raise CaptionerError(f"{into.path}: the JSON is nested too deeply") from error
    images = into.images.values()
    if not into.results and not any(image.split for image in images):
        folder = path if path.is_dir() else path.parent
        listed = _by_lists(folder) or _by_lists(path.resolve().parent if path.is_file() else folder)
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
        return sidecars.digest(path) if sidecars.recognises(Source(path)) else sha256_of(path)
    with activity(f"Reading {path.name}"):
        _, files = _layout(path, sorted(walk(path)))
        listing = [(name, source_digest(path / name)) for name in files]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _summary(file: CaptionFile) -> str:
    columns = ", ".join(f"{role} from {name!r}" for role, name in file.columns.items())
    captions = sum(len(image.captions) for image in file.images)
    counts = Counter(image.split for image in file.images if image.split)
    splits = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    images = f"{len(file.images):,} images" + (f" ({splits})" if splits else "")
    return f"{file.path}: read as {file.format}, {columns}: {captions:,} captions of {images}"


def shape_of(source: Source) -> ModuleType:
    """The first three are told by their first bytes. Any text that is no JSON may be a table."""
    shapes = parquet, workbook, sidecars, json_records
    return next((shape for shape in shapes if shape.recognises(source)), tables)


def _read_file(path: Path, into: Collector) -> str:
    source = Source(path)
    return shape_of(source).read(source, into)


def _read_folder(root: Path, into: Collector) -> str:
    names = sorted(walk(root))
    layout, files = _layout(root, names)
    if layout == "sidecars":
        into.images_in(root)
        sidecars.read_samples(names, lambda name: read_text(root / name, newlines=False), into)
    else:
        paths = (name.split("/") for name in files)
        splits = _by_folders([[*folders, *_WORD_BREAK.split(file)] for *folders, file in paths])
        formats = []
        for name, split in zip(counted(files, "Reading"), splits, strict=True):
            into.path, into.split, into.root = root / name, split, ""
            if layout == "metadata":
                into.folder = name.removesuffix(into.path.name)
                into.images_in(into.path.parent)
            else:  # Shards that hold images often number them afresh.
                into.folder = f"{name}/" if _holds_images(into.path) else ""
            formats.append(_read_file(into.path, into))
        layout = f"{layout} ({', '.join(dict.fromkeys(formats))})"
    images = into.images.values()
    splits = _by_folders([image.name.split("/")[:-1] for image in images])
    for image, split in zip(images, splits, strict=True):
        image.split = image.split or split
    return layout


def _layout(root: Path, names: list[str]) -> tuple[str, list[str]]:
    """How the folder keeps its captions, and in which files."""
    if files := list(filter(_METADATA.fullmatch, names)):
        folders = Counter(PurePosixPath(name).parent for name in files)
        if rivals := [name for name in files if folders[PurePosixPath(name).parent] > 1]:
            raise CaptionerError(f"{root}: has both {rivals[0]} and {rivals[1]}; name one of them")
        return "metadata", files
    if files := list(sidecars.pair(names) or sidecars.pair_apart(names)):
        return "sidecars", files
    if files := list(filter(is_archive, names)):
        has_tars = not all(map(is_parquet, files))
        return "shards", [name for name in files if not has_tars or _holds_images(root / name)]
    others = list(filter(_CAPTION_FILE.fullmatch, names))
    raise CaptionerError(
        f"{root}: found no metadata.jsonl or metadata.csv, no image with a .txt beside it, and no "
        "tar or Parquet shards" + (f"; name the file itself ({examples(others)})" if others else "")
    )


def _holds_images(shard: Path) -> bool:
    if not is_parquet(shard.name):
        return True
    is_index = shard.with_suffix(".tar").exists()  # as img2dataset writes for each tar
    return not is_index and parquet.has_pictures(shard)


def _by_folders(paths: list[list[str]]) -> list[Split | None]:
    """A word of a longer name counts only if most paths have one: a test_tube is no test."""
    named = [next(filter(None, map(split_called, path)), None) for path in paths]
    hinted = [
        split or next(filter(None, map(_split_within, path)), None)
        for split, path in zip(named, paths, strict=True)
    ]
    return hinted if 2 * hinted.count(None) < len(paths) else named


@lru_cache(maxsize=64)
def _split_within(name: str) -> Split | None:
    splits = set(filter(None, map(split_called, _WORD_BREAK.split(name))))
    return splits.pop() if len(splits) == 1 else None


def _by_lists(folder: Path) -> dict[str, Split | None]:
    """By file name, from any of Flickr8k's lists that are in `folder`."""
    splits: dict[str, Split | None] = {}
    for word in ("train", "dev", "test"):
        path, split = folder / f"Flickr_8k.{word}Images.txt", split_called(word)
        for number, line in enumerate(read_text(path).split("\n") if path.is_file() else [], 1):
            try:
                name = line.strip(" \t\xa0./") and clean_name(line).rpartition("/")[2]
                if name and splits.setdefault(name, split) != split:
                    raise EntryError(f"{name} is also in the list of {splits[name]} images")
            except EntryError as error:
                raise error.at(path, f"line {number}") from error
    return splits
