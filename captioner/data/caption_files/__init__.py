"""The user's caption file, read as it is. Formats are told apart by content, never by name."""

from captioner.data.caption_files.collector import MAX_CAPTION_CHARACTERS
from captioner.data.caption_files.contents import CaptionedImage, CaptionFile, ImageId, Split
from captioner.data.caption_files.reader import read_captions

__all__ = [
    "MAX_CAPTION_CHARACTERS",
    "CaptionFile",
    "CaptionedImage",
    "ImageId",
    "Split",
    "read_captions",
]
