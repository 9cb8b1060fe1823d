"""Results replace only what we wrote, and the user has not changed since."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from extract.base.files import atomic_path, remove_partial_files
from extract.base.formats import Format
from extract.base.outputs import OutputError, claim_output
from extract.base.paths import PathLike, sha256_of

logger = logging.getLogger(__name__)

_JOURNAL = Format("captioner-written", remedy="remove it")  # beside each result, with its digest


@contextmanager
def claim_results(
    *paths: PathLike | None, inputs: Iterable[PathLike | None] = ()
) -> Iterator[None]:
    """`claim_output`, which also refuses before the work what `replacing` would after it."""
    with claim_output(*paths, inputs=inputs):
        for path in filter(None, paths):
            _check(Path(path))
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomic_path`, for a result. Call it under a lock."""
    journal = _journal_of(path)
    remove_partial_files(journal.parent, journal.name)
    with atomic_path(path) as partial:
        yield partial
        _check(path)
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
    if not _journal_of(path).exists():
        return False
    with _JOURNAL.reading(_journal_of(path)) as journal:
        return sha256_of(path) in journal["sha256"]


def _check(path: Path) -> None:
    if not _is_replaceable(path):
        raise OutputError(
            f"{path}: would be overwritten, and is not known to be our own unchanged result; "
            "remove it, or name another place"
        )


def _journal_of(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.written.journal")
