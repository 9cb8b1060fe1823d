"""Failures that the user can put right."""


class CaptionerError(Exception):
    """Its message is one line that names the file, the place and the cause."""


class SettingsError(CaptionerError):
    """An unknown setting or an impossible value: a wrong call, so the exit status is 2."""
