"""A caption in a `.txt` beside its image."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from captioner.data.caption_files.shapes.sidecars import pair
from extract.base.errors import SettingsError
from extract.base.files import PARTIAL_SUFFIX, atomic_write
from pipelines.captioning.batch.sources import Item

_HOLDS_A_CAPTION = re.compile(rb'"(caption|text)\w*"\s*:', re.IGNORECASE)
_OPEN_FOLDERS = 32  # A list from `find` returns to each folder after those below it.


class Sidecars:
    def __init__(self, overwrite: bool) -> None:
        self._overwrite, self._folder = overwrite, lru_cache(_OPEN_FOLDERS)(_Folder)
        self.kept = 0  # that were there, and may say something else

    def checked(self, items: Iterable[Item], *, only_lacking: bool) -> Iterator[Item]:
        """Those that can have one. With `only_lacking`, not those whose own will be kept."""
        for item in items:
            if not item.image or item.image.member or item.path.suffix == ".txt":
                raise SettingsError(f"{item.name}: --sidecar needs a plain image file to be beside")
            if twins := self._folder(item.path.parent).twins.get(self._sidecar(item).name):
                raise SettingsError(
                    f"{item.path.parent}: {' and '.join(twins)} would share a sidecar; rename one"
                )
            if only_lacking and self._is_kept(item):
                self.kept += 1
            else:
                yield item

    def write(self, item: Item, caption: str) -> bool:
        """Whether the sidecar now has this caption."""
        path, content = self._sidecar(item), f"{caption}\n".encode()
        if path.is_file() and path.read_bytes() == content:
            return True
        if self._is_kept(item):
            return False
        with atomic_write(path) as file:
            file.write(content)
        return True

    def _sidecar(self, item: Item) -> Path:
        name = self._folder(item.path.parent).plain.get(item.path.name)
        return item.path.with_name(name) if name else item.path.with_suffix(".txt")

    def _is_kept(self, item: Item) -> bool:
        in_json = item.path.name in self._folder(item.path.parent).in_json
        return not self._overwrite and (in_json or os.path.lexists(self._sidecar(item)))


class _Folder:
    """Its captions as `train` would find them, which may be `a.jpg.txt` or `a.json` too."""

    def __init__(self, path: Path) -> None:
        for partial in path.glob(f".*.????????{PARTIAL_SUFFIX}"):  # what a killed job left
            if partial.name.split(".")[-3] in ("txt", "text", "caption"):
                partial.unlink(missing_ok=True)
        names = sorted(entry.name for entry in path.iterdir())
        self.plain: dict[str, str] = {}  # by image
        self.in_json: set[str] = set()
        for name, (images, field) in pair(names).items():
            if field in ("txt", "text", "caption"):
                self.plain |= dict.fromkeys(images, name)
            elif field == "json" and _HOLDS_A_CAPTION.search((path / name).read_bytes()):
                self.in_json.update(images)
        possible = pair([*names, *(f"{Path(name).stem}.txt" for name in names)])
        self.twins = {name: images for name, (images, _) in possible.items() if len(images) > 1}
