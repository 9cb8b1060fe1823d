"""Failures that the user can put right."""

from collections.abc import Collection
from itertools import islice


class Error(Exception):
    """The root of them all. Its message is one line: the file, the place and the cause."""


class CaptionerError(Error):
    """A run, caption file or device cannot be used."""


class SettingsError(CaptionerError):
    """An unknown setting or an impossible value: a wrong call, so the exit status is 2."""


class ExtractError(Error):
    """A store, weights or an image cannot be used."""


class StoreError(ExtractError):
    """A store cannot be read or written as asked."""


def expect(condition: object, fault: str) -> None:
    """An `assert` that stays under `python -O`."""
    if not condition:
        raise AssertionError(fault)


def examples(items: Collection[object]) -> str:
    """The first three, for a message."""
    return ", ".join(map(str, islice(items, 3))) + (", ..." if len(items) > 3 else "")
