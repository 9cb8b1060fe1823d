"""Finding and running the official jars, which the `java` extra installs with pycocoevalcap."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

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
    with running([str(program), "-version"], str(program), _VERSION_TIMEOUT) as java:
        java.wait()
        version = re.search(r'version "(?:1\.)?(\d+)', java.messages())
        if not version:
            raise java.failure("does not give its version")
    return int(version[1])


class JavaProcess:
    """A child with a deadline, whose own last words explain any failure."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[bytes], metric: str) -> None:
        self._process = process
        self._log = log
        self._metric = metric
        self._exceeded: float | None = None

    def ask(self, line: str, answers: int = 1) -> list[str]:
        """Send one line, and read `answers` lines back."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):  # If it has died, the reading below says why.
            self._process.stdin.write(line + "\n")
            self._process.stdin.flush()
        replies = [self._process.stdout.readline() for _ in range(answers)]
        if not replies[-1]:
            raise self.failure(f"ended early with status {self._process.wait()}")
        return [reply.strip() for reply in replies]

    def wait(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            raise self.failure(f"ended with status {self._process.returncode}")

    def time_out(self, seconds: float) -> None:
        self._exceeded = seconds
        self._process.kill()

    def messages(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def failure(self, what: str) -> CaptionerError:
        if self._exceeded is not None:
            what = f"was stopped after {self._exceeded:g} seconds; allow more with --timeout"
        lines = [line.strip() for line in self.messages().splitlines()]
        said = " ".join(line for line in lines if line and not line.startswith(("at ", "... ")))
        suffix = f": {said[-_ERROR_CHARACTERS:]}" if said else ""
        return CaptionerError(f"{self._metric}: Java {what}{suffix}")


@contextmanager
def running(command: Sequence[str], metric: str, timeout: float) -> Iterator[JavaProcess]:
    """Run `command` in a scratch folder, and leave no process behind."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a+b") as log:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise CaptionerError(f"{metric}: cannot run {command[0]}: {error.strerror}") from error
        java = JavaProcess(process, log, metric)
        watchdog = threading.Timer(timeout, java.time_out, [timeout])
        watchdog.start()
        try:
            with activity(f"Running {metric}"):
                yield java
        finally:
            watchdog.cancel()
            with suppress(OSError), process:  # Closes the pipes, which may be broken, and waits.
                process.kill()
