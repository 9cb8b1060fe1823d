"""Failures that the user can put right."""


class ExtractError(Exception):
    """Its message is one line that names the file, the place and the cause."""
