"""What a caption file holds, whatever its format. `reader` reads one as the user keeps it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from extract.base.errors import CaptionerError

ImageId = int | str
Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, by heading or dotted path. None leaves one to be found."""

    image: str | None = None
    caption: str | None = None


class Location(NamedTuple):
    """Where an image is, for captions that are kept with their images."""

    path: str  # absolute, and perhaps leading into an archive
    size: int | None = None  # of an archive's member


@dataclass(frozen=True, slots=True)
class CaptionedImage:
    name: str
    """The path or file name as the file gives it, with `/` and in NFC; else the id as text."""
    image_id: ImageId
    """What a COCO results file calls this image: its COCO id if it has one, else its name."""
    split: Split | None
    captions: tuple[str, ...]
    """Empty for the images of COCO's test server."""
    location: Location | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class CaptionFile:
    path: Path
    format: str
    """Such as coco, karpathy, jsonl, csv or sidecars; the manual lists them."""
    images: list[CaptionedImage]
    """In the order of the file."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the image, id, caption and split were taken from, as far as the file has them."""

    def in_split(self, split: str | None) -> list[CaptionedImage]:
        """The images that the file puts in `split`, or all of them for None."""
        images = [image for image in self.images if split in (None, image.split)]
        if not images:
            present = sorted({image.split for image in self.images if image.split})
            has = f"it has {', '.join(present)}" if present else "it gives no splits"
            raise CaptionerError(f"{self.path}: no image is in the {split} split; {has}")
        return images
