"""Splits that the captions do not state: from the names of folders, or from lists beside them."""

import re
from functools import lru_cache
from pathlib import Path

from captioner.data.caption_files.cells import EntryError, clean_name, split_called
from captioner.data.caption_files.contents import Split
from extract.base.text_files import read_text

WORD_BREAK = re.compile(r"[-_. \d]+")


def by_folders(paths: list[list[str]]) -> list[Split | None]:
    """A word of a longer name counts only if most paths have one: a test_tube is no test."""
    named = [next(filter(None, map(split_called, path)), None) for path in paths]
    hinted = [
        split or next(filter(None, map(_split_within, path)), None)
        for split, path in zip(named, paths, strict=True)
    ]
    return hinted if 2 * hinted.count(None) < len(paths) else named


@lru_cache(maxsize=64)
def _split_within(name: str) -> Split | None:
    splits = set(filter(None, map(split_called, WORD_BREAK.split(name))))
    return splits.pop() if len(splits) == 1 else None


def by_lists(folder: Path) -> dict[str, Split | None]:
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
