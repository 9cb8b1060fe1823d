"""Writing files and folders so that a crash leaves the old content or the new, never a mixture."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from extract.base.own_files import owner_of
from extract.base.progress import counted

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`; on success, sync that file and rename it.

    A file that is replaced keeps its permissions. A link is written through, except within a run
    or a store, where it may lead to another one's file or into a shared cache.
    """
    follow = path.is_symlink() and not (owner_of(path) or owner_of(path.parent))
    place = Path(os.path.realpath(path)) if follow else path
    partial = place.with_name(f".{_short(place.name)}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with naming_errors(path, partial):
            if place.exists():  # Private content is never open to others, even meanwhile.
                partial.touch(0o600)
            yield partial
            sync_to_disk(partial)
            take_the_place_of(place, partial)
    finally:
        if partial.exists():
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def take_the_place_of(place: Path, finished: Path) -> None:
    """The commit: a rename, with the permissions and the group of what was there."""
    if place.exists():
        with suppress(PermissionError):  # as on FAT, or for a group that we are not in
            os.chown(finished, -1, place.stat().st_gid)
        with suppress(PermissionError):
            shutil.copymode(place, finished)
    finished.replace(place)
    sync_to_disk(place.parent)


@contextmanager
def naming_errors(path: Path, temporary: Path) -> Iterator[None]:
    """A failed write names no file, or a temporary one. Name the one that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno and Path(error.filename or temporary).is_relative_to(temporary):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def remove_partial_files(folder: Path, name: str | None = None) -> None:
    """Clear away what killed writers left, of one file or of all. Call it under the lock."""
    for partial in folder.glob(f".{glob.escape(_short(name)) if name else '*'}.*{PARTIAL_SUFFIX}"):
        partial.unlink(missing_ok=True)


def _short(name: str) -> str:
    """Its end, which leaves room for a temporary name's marks in the 255 bytes of a name."""
    return os.fsdecode(os.fsencode(name)[-230:])


def holds_other_files(folder: Path) -> bool:
    """Whether a folder that we are about to claim already holds somebody's files."""
    return folder.is_dir() and any(not child.name.startswith(".") for child in folder.iterdir())


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """An empty, hidden folder beside `destination`, from which finished work is renamed.

    It is removed afterwards, as is one that a killed process left.
    """
    place = destination.resolve()
    staging = place.with_name(f".{_short(place.name)}.staging")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with naming_errors(destination, staging):
            staging.mkdir(parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """`atomic_path` for a folder, which is new or empty."""
    with staging_folder(destination) as staging:
        yield staging
        for path in counted([*staging.rglob("*"), staging], "Syncing", unit="files"):
            sync_to_disk(path)
        take_the_place_of(destination.resolve(), staging)
