"""Flickr8k's and Flickr30k's token files, and Flickr8k's split lists."""

import re
from dataclasses import replace
from pathlib import Path

from captioner.data.caption_files.collector import Collector, EntryError, clean_name
from captioner.data.caption_files.contents import CaptionedImage, Split
from captioner.data.text_files import read_text
from captioner.errors import CaptionerError

_LINE = re.compile(r"([^\t\n,;|#]+)#\d+(?:[\t ]+(.*))?$", re.MULTILINE)
# A spreadsheet quotes a caption that holds a comma or a quote, and doubles the quotes inside.
_QUOTED = re.compile(r'"(?=.*[,"].*")((?:[^"]|"")*)"')
_SPLIT_LISTS: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}


def looks_like_token_file(text: str) -> bool:
    first = _LINE.match(text.lstrip())
    return first is not None and "." in first[1]


def read_token_file(text: str, into: Collector) -> str:
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip()):
            continue
        try:
            if not (entry := _LINE.match(line)):
                raise EntryError(f"expected 'image.jpg#0', a tab and a caption: {line[:60]!r}")
            caption = entry[2] or ""
            if quoted := _QUOTED.fullmatch(caption):
                caption = quoted[1].replace('""', '"')
            into.add_caption(into.add_image(entry[1]), caption)
        except EntryError as error:
            raise error.at(into.path, f"line {number}") from error
    return "flickr"


def with_listed_splits(images: list[CaptionedImage], folder: Path) -> list[CaptionedImage]:
    """The images, with the splits of any Flickr8k lists in `folder`."""
    splits: dict[str, Split] = {}
    for split, list_name in _SPLIT_LISTS.items():
        path = folder / list_name
        lines = read_text(path).split("\n") if path.is_file() else []
        for name in (_file_name(clean_name(line)) for line in lines if line.strip(" \t\xa0./")):
            if splits.setdefault(name, split) != split:
                raise CaptionerError(f"{path}: {name} is also in {_SPLIT_LISTS[splits[name]]}")
    if not splits:
        return images
    return [replace(image, split=splits.get(_file_name(image.name))) for image in images]


def _file_name(name: str) -> str:
    return name.rpartition("/")[2]
