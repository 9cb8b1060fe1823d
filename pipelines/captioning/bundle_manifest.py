"""`bundle.json`: what a bundle holds besides its run. Needs no torch."""

import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from captioner.runs.folder import LOG_NAME
from captioner.runs.record import RECORD_NAME
from extract.base.errors import CaptionerError
from extract.base.formats import Format, Json

MANIFEST_NAME = "bundle.json"


def _to_version_2(old: Json) -> Json:
    """Version 1 had no digests, and no threshold for review."""
    return old | {"digests": {}, "graphs": old["graphs"] and old["graphs"] | {"review_below": None}}


BUNDLE = Format("captioner-bundle", [_to_version_2], "make the bundle again")


@dataclass(frozen=True)
class Graphs:
    """What is needed to drive the ONNX files."""

    stage: str
    precision: str  # of the backbones
    decode: Json  # the settings, whole
    views: dict[str, Json]  # the `size`, `filter` and `shape` of each; the first is attended to
    directions: list[str]
    rows: int  # hypotheses in one step
    predicts_ahead: bool  # so that a search's step is not the plain one
    attention_note: str
    review_below: float | None


@dataclass(frozen=True)
class Bundle:
    path: Path
    settings: dict[str, Any]  # of the extractor, as `VIEW.NAME`
    graphs: Graphs | None
    digests: dict[str, int]  # by file

    @classmethod
    def at(cls, folder: Path) -> "Bundle | None":
        """A run that was trained there has a log, and a `bundle.json` beside that is the user's."""
        if not (folder / MANIFEST_NAME).is_file() or (folder / LOG_NAME).exists():
            return None
        with BUNDLE.reading(folder / MANIFEST_NAME) as data:
            files = {key: str(folder.absolute() / name) for key, name in data["files"].items()}
            settings = data["settings"] | files
            if code := [key for key in settings if key.endswith("extractor")]:
                raise ValueError(f"{code[0]} would run code")
            graphs = data["graphs"] and Graphs(**data["graphs"])
            return cls(folder, settings, graphs, dict(data["digests"]))


def write_manifest(folder: Path, settings: Json, files: Json, graphs: Json | None) -> None:
    """Last of all. `files` are the settings that name a place in the bundle."""
    # People edit the notes, and `sweep --save` the record.
    edited = [*folder.glob("*.md"), *folder.glob("*.txt"), folder / RECORD_NAME]
    digests = {
        path.relative_to(folder).as_posix(): _digest(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path not in edited
    }
    fields = {"settings": settings, "files": files, "graphs": graphs, "digests": digests}
    BUNDLE.write(folder / MANIFEST_NAME, fields)


@contextmanager
def checking(bundles: Sequence[Bundle]) -> Iterator[None]:
    """Check their files in another thread while they load. Damage explains any other failure."""
    expected = {b.path / name: digest for b in bundles for name, digest in b.digests.items()}
    with ThreadPoolExecutor(1) as pool:
        found = pool.map(_digest, expected)
        try:
            yield
        finally:
            for path, digest in zip(expected, found, strict=True):
                if digest != expected[path]:
                    raise CaptionerError(f"{path}: damaged or missing; copy the bundle again")


def graph_path(folder: Path, *parts: str, ahead: bool = False) -> Path:
    """Of the `encoder`, a view's `backbone`, or a direction's `step`."""
    return folder / f"{'.'.join(parts)}{'.ahead' * ahead}.onnx"


def _digest(path: Path) -> int:
    """CRC-32, since it is read at every start: SHA-256 takes longer than the first caption."""
    if not (path.is_file() and path.stat().st_size):
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return crc32(content)
