"""The store's small files: `store.json`, and each view's ledger of shards."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from extract.base.errors import StoreError
from extract.base.files import atomic_write, naming_errors
from extract.base.formats import Format, Json
from extract.store.origins import Version
from extract.store.shards import SHARD_SUFFIX
from extract.store.views import ViewInfo, with_kind

MANIFEST_NAME = "store.json"
STAMPS_NAME = "stamps.json"
LEDGER_NAME = "ledger.txt"

_SHARD_NAME = re.compile(r"(\d{6})-\d{6}" + re.escape(SHARD_SUFFIX))


def _with_kinds(manifest: Json) -> Json:
    views = {name: with_kind(name, view) for name, view in manifest["views"].items()}
    return manifest | {"views": views}


_STORE = Format("captioner-store", [_with_kinds], error=StoreError)
_STAMPS = Format("captioner-stamps", remedy="remove it", error=StoreError)


@dataclass
class Manifest:
    views: dict[str, ViewInfo] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # absolute paths of the image folders

    @classmethod
    def read(cls, store: Path) -> "Manifest":
        path = store / MANIFEST_NAME
        if not path.is_file():
            cause = f"it has no {MANIFEST_NAME}" if store.exists() else "no such folder"
            raise StoreError(f"{store}: not a feature store ({cause}); `extract` makes one")
        with _STORE.reading(path) as data:
            views = {name: ViewInfo.from_json(name, v) for name, v in data["views"].items()}
            return cls(views, list(data["sources"]))

    def write(self, store: Path) -> None:
        views = {name: info.to_json() for name, info in self.views.items()}
        _STORE.write(store / MANIFEST_NAME, {"views": views, "sources": self.sources})


def read_stamps(store: Path) -> dict[str, Version]:
    """By key: files that were last seen with another stamp than their records', such as copies."""
    if not (store / STAMPS_NAME).exists():
        return {}
    with _STAMPS.reading(store / STAMPS_NAME) as data:
        return {key: Version(*version) for key, version in data["images"].items()}


def write_stamps(store: Path, stamps: dict[str, Version]) -> None:
    _STAMPS.write(store / STAMPS_NAME, {"images": stamps}, indent=None)


def shard_name(view: str, generation: int, number: int) -> str:
    return f"{view}/{generation:06d}-{number:06d}{SHARD_SUFFIX}"


def generation_of(shard: str) -> int:
    return int(Path(shard).name.partition("-")[0])


def list_shards(store: Path, view: str) -> list[str]:
    """The view's shards, oldest first: those on disk, and those that ought to be."""
    on_disk = {path.name for path in (store / view).glob(f"*{SHARD_SUFFIX}")}
    return sorted({*read_ledger(store, view), *_shard_names(view, on_disk)})


def read_ledger(store: Path, view: str) -> list[str]:
    """The rename commits a shard; the ledger exists only so that its loss is noticed."""
    path = store / view / LEDGER_NAME
    names = path.read_text("ascii", errors="replace").split() if path.exists() else []
    return _shard_names(view, set(names))


def append_to_ledger(shard: Path) -> None:
    path = shard.with_name(LEDGER_NAME)
    with naming_errors(path, path), path.open("a") as file:
        file.write(f"{shard.name}\n")
        file.flush()
        os.fsync(file.fileno())


def write_ledger(store: Path, view: str, shards: list[str]) -> None:
    with atomic_write(store / view / LEDGER_NAME) as file:
        file.write("".join(f"{Path(shard).name}\n" for shard in shards).encode())


def _shard_names(view: str, names: set[str]) -> list[str]:
    return sorted(f"{view}/{name}" for name in names if _SHARD_NAME.fullmatch(name))
