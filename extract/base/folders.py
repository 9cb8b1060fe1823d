"""Filling a folder so that it appears complete or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from extract.base.files import naming_errors, sync_to_disk, take_the_place_of
from extract.base.progress import counted


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """An empty, hidden folder beside `destination`, from which finished work is renamed.

    It is removed afterwards, as is one that a killed process left.
    """
    place = destination.resolve()
    staging = place.with_name(f".{place.name}.staging")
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
