"""Failures that the user can put right."""

from collections.abc import Collection
from itertools import islice


class CaptionerError(Exception):
    """Its message is one line that names the file, the place and the cause."""


class SettingsError(CaptionerError):
    """An unknown setting or an impossible value: a wrong call, so the exit status is 2."""


def examples(items: Collection[object]) -> str:
    """The first three, for a message."""
    return ", ".join(map(str, islice(items, 3))) + (", ..." if len(items) > 3 else "")
