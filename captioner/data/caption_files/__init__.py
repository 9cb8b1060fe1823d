"""The user's captions, read as they are. A file's format is told by content, never by name."""

from captioner.data.caption_files.contents import (
    CaptionedImage,
    CaptionFile,
    Columns,
    ImageId,
    Split,
)
from captioner.data.caption_files.reader import read_captions, source_digest

__all__ = [
    "CaptionFile",
    "CaptionedImage",
    "Columns",
    "ImageId",
    "Split",
    "read_captions",
    "source_digest",
]
