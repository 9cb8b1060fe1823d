"""Where every reader delivers its entries, to be checked and gathered into images."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path

from captioner.data.caption_files import CaptionedImage, Columns, ImageId, Location, Split
from captioner.data.caption_files.cells import (
    MAX_CAPTION_CHARACTERS,
    NO_VALUE,
    EntryError,
    clean_caption,
    clean_id,
    clean_name,
    clean_split,
)
from captioner.data.caption_files.markup import may_have_markup, without_markup
from extract.archives.members import Member
from extract.base.errors import CaptionerError

logger = logging.getLogger(__name__)

_UNLISTED = "left out {} caption(s) of images that it does not list, the first for id {}"


@dataclass(slots=True)
class _Image:
    name: str
    split: Split | None
    location: Location | None
    captions: list[str] = field(default_factory=list)


class Collector:
    """Gathers one source's entries. `results` are a model's captions, which may be empty."""

    def __init__(
        self, path: Path, chosen: Columns, *, results: bool = False, needs_images: bool = True
    ) -> None:
        self.results, self.needs_images = results, needs_images
        self.chosen = Columns(
            chosen.image, chosen.caption and chosen.caption.removesuffix(".whole")
        )
        self.whole = self.chosen != chosen  # Each cell or sidecar is then one caption.
        self.columns: dict[str, str] = {}  # for each role, the column that was taken
        # A source of several files or sheets sets these three for each.
        self.path = path
        self.folder = ""  # what its names are relative to, ending in "/"
        self.split: Split | None = None
        # Where those names lead, if the images are kept with the captions.
        self.root, self._members = "", dict[str, Member]()
        self._pictures: dict[object, tuple[str, Location]] = {}
        self._source = path
        self.images: dict[ImageId, _Image] = {}
        self._notes: dict[str, list[object]] = defaultdict(list)

    def images_in(self, root: Path, members: Iterable[Member] = ()) -> None:
        """From now on, names are paths in the folder or archive `root`."""
        self.root = f"{root.resolve() if root.is_dir() else root.parent.resolve() / root.name}/"
        self._members = {member.name: member for member in members}

    def add_image(
        self, name: object = None, image_id: object = None, split: object = None
    ) -> ImageId:
        """Note an image, known by its name, its id or both, and return its id."""
        has_name, has_id = name not in (None, ""), image_id not in (None, "")
        if not (has_name or has_id):
            if self.needs_images:
                remedy = "" if self.results else "; with --image-column, such rows are left out"
                raise EntryError(f"a caption without an image{remedy}")
            return self.add_image(None, -1 - len(self.images), split)
        path = clean_name(name if has_name else clean_id(image_id))
        in_split, location = clean_split(split) or self.split, None
        if (self.root or self.folder) and not (path.startswith("/") or "://" in path):
            path, location = self._placed(str(name), path, (in_split, str(image_id)))
        key = clean_id(image_id if has_id else path)
        new = _Image(path, in_split, location)
        if (known := self.images.setdefault(key, new)) is new:
            return key
        if known.name != new.name:
            raise EntryError(f"the id {key} is given to both {known.name} and {new.name}")
        if known.split and new.split and known.split != new.split:
            raise EntryError(f"{new.name} is in both the {known.split} and {new.split} splits")
        known.split = known.split or new.split
        return key

    def _placed(self, name: str, path: str, labels: object) -> tuple[str, Location | None]:
        """Its name in the source, and its place. One picture's rows may run into the next shard."""
        if not (self.root and (member := self._members.get(name))):
            is_file = self.root and not self._members
            return self.folder + path, Location(self.root + path) if is_file else None
        placed = self.folder + path, Location(self.root + name, member.size)
        if not member.digest:
            return placed
        # A name that only gives the row ends in part of the digest.
        own_name = not name.endswith(member.digest[:12]) and name
        return self._pictures.setdefault((member.digest, own_name, labels), placed)

    def add_caption(self, image_id: ImageId, caption: object) -> None:
        if (image := self.images.get(image_id)) is None:
            self.note(_UNLISTED, image_id)
            return
        absent = caption is None or caption != caption  # NaN, which pandas writes into JSON
        text = "" if absent else clean_caption(caption)
        if may_have_markup(raw := str(caption)) and text != (text := without_markup(raw)):
            self.note("took special tokens or HTML off {} caption(s), the first for {}", image.name)
        if text not in NO_VALUE or (self.results and not absent):
            image.captions.append(text)
        elif self.results:
            raise EntryError(f"the result for {image.name} has no caption")
        elif text:
            self.note("left out {} placeholder(s) for a caption, the first {}", repr(text))
        else:
            self.note("left out {} empty caption(s), the first for {}", image.name)

    def add_if_plain(self, image_id: object, caption: object) -> bool:
        """`add_caption` in one call, for the many that need no care. False leaves it undone."""
        if type(image_id) is not int or type(caption) is not str:
            return False
        image, text = self.images.get(image_id), caption.strip()
        if (
            image is not None
            and len(caption) <= MAX_CAPTION_CHARACTERS
            and " " in text
            and "  " not in text
            and text.isascii()
            and text.isprintable()
            and not may_have_markup(text)
        ):
            image.captions.append(text)
            return True
        return False

    @contextmanager
    def choosing_within(self, parts: Iterable[str]) -> Iterator[None]:
        """While a list or sheet is read, a chosen column's path may begin with that one's name."""
        chosen = self.chosen
        prefix = re.compile(rf"^(?:{'|'.join(map(re.escape, parts))})\.")
        self.chosen = Columns(*(name and prefix.sub("", name) for name in astuple(chosen)))
        yield
        self.chosen = chosen

    def note(self, warning: str, example: object = None) -> None:
        """One warning for all of a kind, which is filled with their count and the first example."""
        self._notes[warning].append(example)

    def finish(self) -> list[CaptionedImage]:
        if not self.images:
            raise CaptionerError(f"{self._source}: it holds no images or captions")
        for warning, cases in self._notes.items():
            logger.warning("%s: %s", self._source, warning.format(len(cases), cases[0]))
        return [
            CaptionedImage(image.name, image_id, image.split, tuple(image.captions), image.location)
            for image_id, image in self.images.items()
        ]
