"""Every step that changes a file under the current folder, and a fault at the nth."""

import builtins
import errno
import io
import os
import resource
import signal
import sqlite3
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import lmdb

# A kill; one failed step; and a disk that stays full. A write that is hit is left half done.
MODES = ("kill", "fail", "full")


class Step(NamedTuple):
    action: str  # write, sync, rename or remove
    path: str
    source: str = ""  # of a rename

    @property
    def modes(self):
        return ("kill",) if self.action == "remove" else MODES


class Injector:
    def __init__(self, at=None, mode=None, before_step=lambda: None):
        self.steps = []
        self._at, self._mode, self._before_step = at, mode, before_step
        self._names = {}  # of open descriptors

    def hits(self, action, path, source=""):
        """Count a step, and say whether it is to go wrong."""
        if not _is_ours(path):
            return False
        self._before_step()
        number = len(self.steps)
        self.steps.append(step := Step(action, _relative(path), source and _relative(source)))
        if self._mode not in step.modes:
            return False
        return number == self._at or (self._mode == "full" and number > self._at)

    def strike(self):
        if self._mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        code = errno.ENOSPC if self._mode == "full" else errno.EIO
        raise OSError(code, os.strerror(code))

    @contextmanager
    def installed(self):
        opener = self._opener(io.open)
        replacements = [
            (io, "open", opener),
            (builtins, "open", opener),
            (os, "open", self._naming(os.open)),
            (os, "fsync", self._guarded(os.fsync, lambda fd: ("sync", self._names.get(fd)))),
            (os, "replace", self._guarded(os.replace, lambda old, new: ("rename", new, old))),
            (os, "rename", self._guarded(os.rename, lambda old, new: ("rename", new, old))),
            (os, "unlink", self._guarded(os.unlink, lambda path: ("remove", path))),
            (lmdb, "open", self._database(lmdb.open)),
            (sqlite3, "connect", self._journal(sqlite3.connect)),
        ]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield self

    def _guarded(self, function, describe):
        def call(*arguments, **options):
            if self.hits(*describe(*arguments)):
                self.strike()
            return function(*arguments, **options)

        return call

    def _naming(self, open_descriptor):
        def call(path, *arguments, **options):
            descriptor = open_descriptor(path, *arguments, **options)
            self._names[descriptor] = path
            return descriptor

        return call

    def _opener(self, real_open):
        injector = self

        class File(io.FileIO):
            torn = False

            def write(self, data):
                """As the system does it: a short write, and then the error."""
                if self.torn:
                    self.torn = False
                    injector.strike()
                if not injector.hits("write", self.name):
                    return super().write(data)
                # A disk that is full already takes nothing.
                if len(data) < 2 or len(injector.steps) - 1 > injector._at:
                    injector.strike()
                self.torn = True
                return super().write(data[: len(data) // 2])

        def call(path, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **more):
            if not (set(mode) & set("wax+") and _is_ours(path)):
                return real_open(path, mode, buffering, encoding, errors, newline, **more)
            raw = File(path, mode.replace("t", ""))
            self._names[raw.fileno()] = path
            file = io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

        return call

    def _database(self, open_database):
        """LMDB writes from C, so the system itself stops it, after the first two pages."""

        @contextmanager
        def call(path, **options):
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            with open_database(path, **options) as database:
                if self.hits("write", path):
                    size = Path(path).stat().st_size + 100
                    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
                try:
                    yield database
                except lmdb.Error:
                    if self._mode == "kill":
                        self.strike()
                    raise
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        return call

    def _journal(self, connect):
        """SQLite writes from C too, and keeps its own commits whole. Each is one step."""
        injector = self

        def call(path, **options):
            class Connection(sqlite3.Connection):
                def __exit__(self, kind, *error):
                    if not kind and self.in_transaction and path and injector.hits("write", path):
                        if injector._mode == "kill":
                            injector.strike()
                        self.rollback()
                        raise sqlite3.OperationalError("database or disk is full")
                    return super().__exit__(kind, *error)

            return connect(path, factory=Connection, **options)

        return call


def _is_ours(path):
    return isinstance(path, str | os.PathLike) and not _relative(path).startswith("..")


def _relative(path):
    return os.path.relpath(path)
