"""Finding the code of a run's model: ours, installed, or in a file that the caller names.

What the run says of its origin chooses among those. It never leads to any other code.
"""

import functools
import logging
from pathlib import Path

from captioner.models import installed_architectures, load_architecture
from captioner.runs.folder import ModelFiles
from captioner.runs.record import RECORD_NAME, RunRecord
from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Json
from extract.base.paths import as_paths, sha256_of
from extract.base.plugins import Plugin, names_a_file

logger = logging.getLogger(__name__)


def find_code(run: Path, record: RunRecord[Json], model_file: ModelFiles) -> Plugin:
    name, origin = record.architecture, record.origin
    named = _python_files(model_file)
    if names_a_file(name):
        raise CaptionerError(f"{run / RECORD_NAME}: damaged (its architecture is {name!r})")
    if not origin:
        return load_architecture(name)
    same = [path for path in named if sha256_of(path) == origin.get("sha256")]
    if fitting := same or [path for path in named if path.stem == name]:
        code = load_architecture(str(fitting[0]))
    elif name in installed_architectures():
        code = load_architecture(name)
    else:
        source = origin.get("file") or f"the package {origin.get('package')}"
        raise CaptionerError(
            f"{run}: its model's code came from {source}, and a run executes nothing unasked; "
            f"if you trust that code, install it or name it with --model {name}.py"
        )
    if code.origin["sha256"] != origin.get("sha256"):
        _warn_once(f"{code.module.__file__} has changed since {run} was trained with it")
    return code


def _python_files(model_file: ModelFiles) -> list[Path]:
    paths = [path.expanduser() for path in as_paths(model_file or [])]
    for path in paths:
        if not (names_a_file(path.name) and path.is_file()):
            raise SettingsError(f"--model {path}: is not a Python file; a run knows its own model")
    return paths


@functools.cache  # One command may open a run several times.
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
