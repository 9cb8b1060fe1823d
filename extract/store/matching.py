"""Finding the key that a caption file's name for an image refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

_COCO_STEM = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?(\d{1,18})")


def as_key(path: str) -> str:
    """A path as text in NFC. Bytes that are not UTF-8 are spelt as `%E9`."""
    printable = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", path)
    return unicodedata.normalize("NFC", printable)


class KeyMatcher:
    """Matches by key, else file name, else stem, else COCO id."""

    def __init__(self, paths: Mapping[str, Path | None]) -> None:
        """`paths` gives each key's image file where known; its folders tell namesakes apart."""
        self._paths = paths
        self._parts = {
            key: PurePosixPath(as_key(path.as_posix()) if path else key).parts
            for key, path in paths.items()
        }
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_id: dict[int, list[str]] = defaultdict(list)
        for key in paths:
            path = PurePosixPath(key)
            self._by_name[path.name].append(key)
            self._by_stem[path.stem].append(key)
            if (number := coco_id(path.stem)) is not None:
                self._by_id[number].append(key)

    def match(self, name: str, image_id: int | str | None = None) -> list[str]:
        """The keys that fit best: one for a match, none or several otherwise."""
        if name in self._parts:
            return [name]
        path = PurePosixPath(name)
        keys = (
            self._by_name.get(path.name)
            or self._by_stem.get(path.name)
            or self._by_stem.get(path.stem)
            or self._match_id(path, image_id)
        )
        keys = [key for key in keys if not self._names_a_neighbour(key, path)]
        shared = {key: self._shared_folders(key, path) for key in keys}
        most = max(shared.values(), default=0)
        return [key for key in keys if shared[key] == most]

    def _match_id(self, path: PurePosixPath, image_id: int | str | None) -> list[str]:
        named = coco_id(path.stem)
        number = image_id if isinstance(image_id, int) else named
        keys = [] if number is None else self._by_id.get(number, [])
        # zebra.jpg with id 1 is the imported record 1, but it is not the file 001.jpg.
        return [key for key in keys if named is not None or self._paths[key] is None]

    def _names_a_neighbour(self, key: str, path: PurePosixPath) -> bool:
        """Whether `val/001.jpg` is a file of its own beside the key's `train/001.jpg`."""
        ours, folder = self._paths[key], path.parent.name
        if ours is None or folder in ("", ours.parent.name):
            return False
        return os.path.isfile(ours.parent.parent / folder / path.name)  # noqa: PTH113 (never raises)

    def _shared_folders(self, key: str, path: PurePosixPath) -> int:
        pairs = list(zip(self._parts[key][-2::-1], path.parts[-2::-1], strict=False))
        return next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def coco_id(stem: str) -> int | None:
    return int(found[1]) if (found := _COCO_STEM.fullmatch(stem)) else None
