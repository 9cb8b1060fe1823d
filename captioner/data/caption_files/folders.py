"""Folders: of images with metadata files or sidecar files, or of shards."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath

from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes import read_file, sidecars
from captioner.data.caption_files.splits import WORD_BREAK, by_folders
from extract.archives import parquet
from extract.archives.members import is_archive, is_parquet
from extract.base.errors import CaptionerError, examples
from extract.base.progress import counted
from extract.base.text_files import read_text
from extract.base.walking import walk

_METADATA = re.compile(r"(.*/)?metadata\.(jsonl|csv|parquet)")
_CAPTION_FILE = re.compile(r".*\.(txt|csv|tsv|jsonl?|xlsx)")


def read_folder(root: Path, into: Collector) -> str:
    names = sorted(walk(root))
    layout, files = _layout(root, names)
    if layout == "sidecars":
        into.images_in(root)
        sidecars.read_samples(names, lambda name: read_text(root / name, newlines=False), into)
    else:
        paths = (name.split("/") for name in files)
        splits = by_folders([[*folders, *WORD_BREAK.split(file)] for *folders, file in paths])
        formats = []
        for name, split in zip(counted(files, "Reading"), splits, strict=True):
            into.path, into.split, into.root = root / name, split, ""
            if layout == "metadata":
                into.folder = name.removesuffix(into.path.name)
                into.images_in(into.path.parent)
            else:  # Shards that hold images often number them afresh.
                into.folder = f"{name}/" if _holds_images(into.path) else ""
            formats.append(read_file(into.path, into))
        layout = f"{layout} ({', '.join(dict.fromkeys(formats))})"
    images = into.images.values()
    splits = by_folders([image.name.split("/")[:-1] for image in images])
    for image, split in zip(images, splits, strict=True):
        image.split = image.split or split
    return layout


def caption_files_in(root: Path) -> list[str]:
    return _layout(root, sorted(walk(root)))[1]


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
    if shard.with_suffix(".tar").exists():  # img2dataset's index of that tar
        return False
    with parquet.opened(shard) as file:
        return bool(parquet.picture_columns(file))
