"""Finding and running the official jars, which the `java` extra installs with pycocoevalcap."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from extract.base.errors import CaptionerError
from extract.base.paths import stamp_of
from extract.base.progress import activity

_VERSION_TIMEOUT = 60
_ERROR_CHARACTERS = 400


def official_file(relative_path: str, metric: str) -> Path:
    """A file of the pycocoevalcap package, which is located but never imported or written to."""
    package = importlib.util.find_spec("pycocoevalcap")
    for folder in (package.submodule_search_locations or ()) if package else ():
        if (path := Path(folder, relative_path)).is_file():
            return path
    raise CaptionerError(
        f"{metric} needs the official {Path(relative_path).name}; install the 'java' extra, "
        "or: pip install pycocoevalcap==1.2"
    )


def find_java(metric: str, variable: str = "CAPTIONER_JAVA") -> tuple[str, int]:
    """The Java that `variable` names, else the one on the PATH, and its major version."""
    named = os.environ.get(variable) or os.environ.get("CAPTIONER_JAVA")
    program = shutil.which(named or "java")
    if program is None:
        cause = f"{named} is not a program" if named else "there is none on the PATH"
        raise CaptionerError(f"{metric} needs Java, and {cause}; install it or set {variable}")
    path = Path(program).absolute()
    return str(path), _version(path, stamp_of(path.stat()))


@cache  # Asking starts a virtual machine.
def _version(program: Path, stamp: int) -> int:
    java = run_java([str(program), "-version"], str(program), _VERSION_TIMEOUT)
    if not (version := re.search(r'version "(?:1\.)?(\d+)', java.stderr.decode(errors="replace"))):
        raise failure(str(program), "does not give its version", java.stderr)
    return int(version[1])


def run_java(
    command: Sequence[str], metric: str, timeout: float, request: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    """Run `command` to its end in a scratch folder, with `request` as its input."""
    with tempfile.TemporaryDirectory() as folder, activity(f"Running {metric}"):
        try:
            java = subprocess.run(
                command, input=request, capture_output=True, cwd=folder, timeout=timeout
            )
        except subprocess.TimeoutExpired as error:
            what = f"was stopped after {timeout:g} seconds; allow more with --timeout"
            raise failure(metric, what, error.stderr or b"") from error
        except OSError as error:
            raise CaptionerError(f"{metric}: cannot run {command[0]}: {error.strerror}") from error
    if java.returncode:
        raise failure(metric, f"ended with status {java.returncode}", java.stderr)
    return java


def failure(metric: str, what: str, stderr: bytes) -> CaptionerError:
    """With Java's own last words, but not its stack trace."""
    lines = [line.strip() for line in stderr.decode(errors="replace").splitlines()]
    said = " ".join(line for line in lines if line and not line.startswith(("at ", "... ")))
    suffix = f": {said[-_ERROR_CHARACTERS:]}" if said else ""
    return CaptionerError(f"{metric}: Java {what}{suffix}")
