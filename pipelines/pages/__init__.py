"""What the report and the server's page share: a frame, a style sheet and an attention viewer."""

from pipelines.pages.content import thumbnail
from pipelines.pages.rendering import render

__all__ = ["render", "thumbnail"]
