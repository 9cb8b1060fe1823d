"""Token files (`a.jpg#0`, a tab, the caption), and Flickr8k's split lists."""

import re
from dataclasses import replace
from pathlib import Path

from captioner.data.caption_files.cells import CAPTION_NUMBER, EntryError, clean_name, kind_of
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.contents import CaptionedImage, Split
from captioner.data.caption_files.shapes.tables import read_pairs
from captioner.data.caption_files.source import Source
from extract.base.errors import CaptionerError
from extract.base.text_files import read_text

_NUMBERED_NAME = re.compile(
    rf"^ *([^\t\n,;|#]{{1,4096}}{CAPTION_NUMBER})(?:[\t \xa0]+|$)", re.MULTILINE
)
_SPLIT_LISTS: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}


def recognises(source: Source) -> bool:
    first = _NUMBERED_NAME.match(source.text.lstrip())
    return first is not None and kind_of(first[1]) is not None


def read(source: Source, into: Collector) -> str:
    """It is a table without a header, once any editor's spaces are a tab again."""
    read_pairs(_NUMBERED_NAME.sub("\\1\t", source.text), into)
    return "flickr"


def with_listed_splits(images: list[CaptionedImage], folder: Path) -> list[CaptionedImage]:
    """The images, with the splits of any Flickr8k lists in `folder`."""
    splits: dict[str, Split] = {}
    for split, list_name in _SPLIT_LISTS.items():
        path = folder / list_name
        lines = read_text(path).split("\n") if path.is_file() else []
        for number, line in enumerate(lines, 1):
            if not line.strip(" \t\xa0./"):
                continue
            try:
                name = _file_name(clean_name(line))
            except EntryError as error:
                raise error.at(path, f"line {number}") from error
            if splits.setdefault(name, split) != split:
                raise CaptionerError(f"{path}: {name} is also in {_SPLIT_LISTS[splits[name]]}")
    if not splits:
        return images
    return [replace(image, split=splits.get(_file_name(image.name))) for image in images]


def _file_name(name: str) -> str:
    return name.rpartition("/")[2]
