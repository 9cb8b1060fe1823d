"""Whether a job may go on from its journal, and may replace its file."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from captioner.runs import RunFolder
from extract.base.files import atomic_write
from extract.base.outputs import OutputError
from extract.base.paths import as_paths, sha256_of
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.batch.worker import Setup
from pipelines.captioning.bundle_manifest import Bundle


class Output:
    def __init__(self, path: Path, journal: Journal, setup: Setup, overwrite: bool) -> None:
        self._path, self._journal, self._found = path, journal, _digest(path)
        self._is_ours = self._found in (None, *(journal.fact("written") or ()))
        if not (overwrite or self._is_ours):
            raise OutputError(
                f"{path}: was edited, or not written by `caption`; name another, "
                "or pass --overwrite"
            )
        earlier, now = journal.fact("fingerprint") or {}, _fingerprint(setup)
        if differing := [key for key in earlier | now if earlier.get(key) != now.get(key)]:
            if earlier and not overwrite:
                raise OutputError(
                    f"{path}: was begun with another {differing[0].removesuffix(' 1')}; name "
                    "another file, or pass --overwrite to caption all again"
                )
            journal.start_over(now)

    def write(self, lines: Iterable[str]) -> None:
        digest = hashlib.sha256()
        with atomic_write(self._path) as file:
            for line in lines:
                file.write(encoded := line.encode())
                digest.update(encoded)
            if _digest(self._path) not in (None, self._found):
                raise OutputError(
                    f"{self._path}: was edited while the job ran; move it away and run again. "
                    "The new captions are saved"
                )
            # A kill leaves the old file or the new, and either is ours to replace.
            self._journal.note("written", [digest.hexdigest(), *[self._found] * self._is_ours])


def _digest(path: Path) -> str | None:
    return sha256_of(path) if path.exists() else None


def _fingerprint(setup: Setup) -> dict[str, str]:
    """All that decides a caption, but for the picture."""
    options = setup.options
    found = {key: str(value) for key, value in options["settings"].items()}
    found |= {"--seed": str(setup.seed), "--preset": str(options["preset"])}
    for name, given in (("--model", options["model_file"]), ("--relations", options["relations"])):
        found[name] = " ".join(map(sha256_of, as_paths(given or ())))
    parts: list[Any]
    for number, path in enumerate(setup.runs, 1):
        run, bundle = RunFolder(path), Bundle.at(path)
        if bundle and bundle.graphs:  # Its backbones are those that its record names.
            files = sorted([*path.glob("encoder.*"), *path.glob("step.*")])
            parts = [*map(sha256_of, files), bundle.graphs]
        else:
            stage = run.choose_stage(options["stage"])
            parts = [sha256_of(run.weights_path(stage)), run.stored.tuned.get(stage)]
            if (relations := run.stored.inputs.get("relations")) and not options["relations"]:
                parts.append(_digest(Path(relations)))
        found[f"run {number}"] = " ".join(map(str, parts))
    return found
