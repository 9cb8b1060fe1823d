"""The one place that decides whether a path may be written."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from extract.base.errors import SettingsError, StoreError
from extract.base.files import remove_partial_files
from extract.base.locks import locked
from extract.base.own_files import LOCK_NAME, owner_of
from extract.base.paths import PathLike

Kind = Literal["file", "folder", "new"]


class OutputError(SettingsError, StoreError):
    """Writing there would destroy something."""


@contextmanager
def claim_output(
    *paths: PathLike | None, inputs: Iterable[PathLike | None] = (), kind: Kind = "file"
) -> Iterator[None]:
    """Be the one writer of these paths, from before the work until they are written.

    None of them may be one of `inputs`, by any name, nor part of a run or a store. A "file" may
    replace an earlier result, a "folder" is made or added to, and a "new" file or folder replaces
    nothing. None is passed over, for an option that was not given.
    """
    outputs = [Path(path) for path in paths if path is not None]
    read = [Path(path) for path in inputs if path is not None]
    places = [Path(os.path.realpath(path)) for path in outputs]
    for path, place in zip(outputs, places, strict=True):
        if places.count(place) > 1:
            raise OutputError(f"{path}: is named for two outputs")
        _check(path, place, read, kind)
    with ExitStack() as stack:
        for path, place in zip(outputs, places, strict=True):
            beside = place.parent / f".{place.name}{LOCK_NAME}"
            lock = place / LOCK_NAME if kind == "folder" else beside
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(lock, path))
            if kind != "folder":
                remove_partial_files(place.parent, place.name)
            # Only now is it certain that no other writer has just finished.
            if kind == "new" and place.exists() and not _is_empty_folder(place):
                raise OutputError(f"{path}: already exists; remove it or name another place")
        yield


def _check(path: Path, place: Path, inputs: list[Path], kind: Kind) -> None:
    if place.exists() and any(given.exists() and place.samefile(given) for given in inputs):
        raise OutputError(f"{path}: is an input, and would be overwritten; name another place")
    # A link is both where it lies and where it leads.
    for name in (place, Path(os.path.realpath(path.parent), path.name)):
        for part in (name, *name.parents):
            if owner := owner_of(part):
                raise OutputError(
                    f"{path}: belongs to the {owner} {part.parent}; name another place"
                )
    if kind == "file" and path.exists() and not path.is_file():
        raise OutputError(f"{path}: is a {'folder' if path.is_dir() else 'device'}; name a file")
    if kind == "folder" and path.exists() and not path.is_dir():
        raise OutputError(f"{path}: is a file; name a folder")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
