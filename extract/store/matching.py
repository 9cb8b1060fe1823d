"""Finding the key that a caption file's name for an image refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from extract.archives.members import split_path

_COCO_STEM = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?(\d{1,18})")
_QUERY = re.compile(r"(\.[A-Za-z]{3,4})\?.*")  # a.jpg?v=1
_SUFFIX = re.compile(r"(?<=.)\.[A-Za-z][A-Za-z0-9]{1,4}$")  # not the .2 of scan_1.2


def as_key(path: str) -> str:
    """A path as text in NFC. Bytes that are not UTF-8 are spelt as `%E9`."""
    if path.isascii():
        return path
    printable = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", path)
    return unicodedata.normalize("NFC", printable)


class KeyMatcher:
    """Matches by key, else file name, else stem, else COCO id. Each index is built when needed."""

    def __init__(self, paths: Mapping[str, Path | None]) -> None:
        """`paths` gives each key's image file where known; its folders tell namesakes apart."""
        self._paths = paths

    def match(self, name: str, image_id: int | str | None = None) -> list[str]:
        """The keys that fit best: one for a match, none or several otherwise."""
        if name in self._paths:
            return [name]
        if "://" in name:
            return self._match_address(name, image_id)
        if (bare := _QUERY.sub(r"\1", name)) != name and (found := self.match(bare, image_id)):
            return found
        if not (member := _from_archive(name)):
            return self._match_path(name, image_id)
        # Shards number their images afresh, so only an unpacked file may stand for another's.
        if keys := self._by_member.get(member):
            return self._closest(keys, name.split("/")[:-1])
        return [k for k in self._match_path(name, image_id) if not _from_archive(self._path_of(k))]

    def at(self, path: str) -> list[str]:
        """The key of the image that was at this absolute path, if any."""
        return self._by_path.get(as_key(path), [])

    def _match_path(self, name: str, image_id: int | str | None) -> list[str]:
        *folders, file = name.split("/")
        keys = self._match_file(file) or self._match_number(coco_id(_stem(file)), image_id)
        if not (folders and keys):
            return list(keys)
        keys = [key for key in keys if not self._is_elsewhere(key, folders[-1], file)]
        return self._closest(keys, folders)

    def _closest(self, keys: list[str], folders: list[str]) -> list[str]:
        if len(keys) < 2:
            return list(keys)
        shared = {key: _shared_folders(self._folders_of(key), folders) for key in keys}
        most = max(shared.values())
        return [key for key in keys if shared[key] == most]

    def _match_file(self, file: str) -> list[str]:
        return self._by_name.get(file) or self._by_stem.get(file) or self._by_stem[_stem(file)]

    def _match_number(self, in_name: int | None, image_id: int | str | None) -> list[str]:
        """A file is matched by the number in its name; only an imported record by its id."""
        keys = [] if in_name is None else self._by_number[in_name]
        if not isinstance(image_id, int) or image_id == in_name:
            return keys
        imported = [k for k in self._by_number[image_id] if _stem(k) == k and not self._paths[k]]
        # For 0005.jpg with the id 4, the record 0004 is its neighbour's stem, not its own id.
        return keys + [key for key in imported if in_name is None or key == str(image_id)]

    def _match_address(self, url: str, image_id: int | str | None) -> list[str]:
        """A download is named after its address or after its id. If both are here, both fit."""
        path = unquote(re.split("[?#]", url)[0].partition("://")[2])
        file = path.rpartition("/")[2]
        # The 88 of .../get/88 is not the number of 000088.jpg.
        keys = self.match(path, image_id) if _stem(file) != file else self._match_file(file)
        keys = keys or self._match_file(url.rpartition("/")[2])
        by_id = self.match(image_id) if isinstance(image_id, str) and "://" not in image_id else []
        return list(dict.fromkeys([*keys, *by_id]))

    def _is_elsewhere(self, key: str, folder: str, file: str) -> bool:
        """Whether `val/001.jpg` means another image than the key's `train/001.jpg`."""
        ours = self._folders_of(key)
        if not ours or folder == ours[-1]:
            return False
        path = self._paths[key]
        if path and os.path.isfile(path.parent.parent / folder / file):  # noqa: PTH113 (never raises)
            return True
        return folder in self._folder_names and folder not in ours and not file.startswith("COCO_")

    def _folders_of(self, key: str) -> list[str]:
        return self._path_of(key).split("/")[:-1]

    def _path_of(self, key: str) -> str:
        path = self._paths[key]
        return as_key(path.as_posix()) if path else key

    @cached_property
    def _by_path(self) -> dict[str, list[str]]:
        return {self._path_of(key): [key] for key in self._paths}

    @cached_property
    def _by_member(self) -> dict[Hashable, list[str]]:
        return self._index(lambda key: _from_archive(self._path_of(key)))

    @cached_property
    def _folder_names(self) -> set[str]:
        return {name for key in self._paths for name in self._folders_of(key)[-1:]}

    @cached_property
    def _by_name(self) -> dict[Hashable, list[str]]:
        return self._index(lambda key: key.rpartition("/")[2])

    @cached_property
    def _by_stem(self) -> dict[Hashable, list[str]]:
        return self._index(lambda key: _stem(key.rpartition("/")[2]))

    @cached_property
    def _by_number(self) -> dict[Hashable, list[str]]:
        return self._index(lambda key: coco_id(_stem(key.rpartition("/")[2])))

    def _index(self, form_of: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
        index = defaultdict(list)
        for key in self._paths:
            index[form_of(key)].append(key)
        return index


def coco_id(stem: str) -> int | None:
    return int(found[1]) if (found := _COCO_STEM.fullmatch(stem)) else None


def _from_archive(path: str) -> str | None:
    """`0.tar/a.jpg` of `data/0.tar/a.jpg`."""
    parts = split_path(path)
    return parts and f"{parts[0].rpartition('/')[2]}/{parts[1]}"


def _shared_folders(ours: list[str], theirs: list[str]) -> int:
    """How many are the same, counting from the file upwards."""
    pairs = list(zip(reversed(ours), reversed(theirs), strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _stem(file: str) -> str:
    return _SUFFIX.sub("", file)
