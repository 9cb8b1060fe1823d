"""What every engine of a run's folder is keyed by, besides its weights."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.runs.folder import FREQUENCIES_NAME, SUBWORDS_NAME, VOCABULARY_NAME
from captioner.runs.record import RECORD_NAME
from extract.base.paths import PathLike, sha256_of
from pipelines.captioning.bundle_manifest import MANIFEST_NAME

OTHER_FILES = "record, vocabulary or extractor"
_NAMES = (RECORD_NAME, MANIFEST_NAME, VOCABULARY_NAME, SUBWORDS_NAME, FREQUENCIES_NAME)


def fingerprint_of(runs: Sequence[Path], settings: Mapping[str, Any]) -> dict[str, str]:
    """A setting that names a file, such as an extractor's code or weights, is also its content."""
    found = {key: str(value) for key, value in settings.items()}
    files: list[PathLike] = [
        *(run / name for run in runs for name in _NAMES),
        *sorted(found.values()),
    ]
    return found | {OTHER_FILES: digests(files)}


def digests(paths: Iterable[PathLike]) -> str:
    """Of those that are files."""
    return " ".join(sha256_of(Path(path)) for path in filter(os.path.isfile, paths))
