"""What may be written: no input, nothing of a run or a store, and no file of the user's."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from extract.base.errors import SettingsError, StoreError
from extract.base.files import atomic_path, remove_partial_files
from extract.base.formats import Format
from extract.base.locks import locked
from extract.base.own_files import LOCK_NAME, owner_of
from extract.base.paths import PathLike, sha256_of

logger = logging.getLogger(__name__)

Kind = Literal["file", "folder", "new"]
_JOURNAL = Format("captioner-written", remedy="remove it")  # beside each result, with its digest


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
            if kind == "new" and place.exists() and (not place.is_dir() or any(place.iterdir())):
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


@contextmanager
def claim_results(
    *paths: PathLike | None, inputs: Iterable[PathLike | None] = ()
) -> Iterator[None]:
    """`claim_output`, which also refuses before the work what `replacing` would after it."""
    with claim_output(*paths, inputs=inputs):
        for path in filter(None, paths):
            _check_replaceable(Path(path))
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomic_path`, for a result. Call it under a lock."""
    journal = _journal_of(path)
    remove_partial_files(journal.parent, journal.name)
    with atomic_path(path) as partial:
        yield partial
        _check_replaceable(path)
        # The earlier one stays ours, in case the rename never comes.
        digests = [sha256_of(file) for file in (partial, path) if file.exists()]
        _JOURNAL.write(journal, {"sha256": digests})


def free_stem(stem: Path, suffixes: Collection[str]) -> Path:
    """For results that nobody named: `stem`, or `stem-2` and so on where the user's files are."""
    free, number = stem, 1
    while kept := [p for suffix in suffixes if not _is_replaceable(p := Path(f"{free}{suffix}"))]:
        logger.warning("%s is not known to be our own unchanged result, so it is kept", kept[0])
        number += 1
        free = Path(f"{stem}-{number}")
    return free


def _is_replaceable(path: Path) -> bool:
    if not (path.exists() and path.stat().st_size):
        return True
    if not (journal := _journal_of(path)).exists():
        return False
    with _JOURNAL.reading(journal) as written:
        return sha256_of(path) in written["sha256"]


def _check_replaceable(path: Path) -> None:
    if not _is_replaceable(path):
        raise OutputError(
            f"{path}: would be overwritten, and is not known to be our own unchanged result; "
            "remove it, or name another place"
        )


def _journal_of(path: Path) -> Path:
    place = path.resolve()
    return place.with_name(f".{place.name}.written.journal")
