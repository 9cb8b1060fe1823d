"""Reading sentences that have no images, for `train --text`."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

from captioner.data.caption_files import CaptionedImage, Columns
from captioner.data.caption_files.cells import (
    IMAGE_SUFFIX,
    NO_VALUE,
    EntryError,
    clean_caption,
    kind_of,
)
from captioner.data.caption_files.choosing import NoSuchColumnError, names_a_caption
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.markup import (
    FENCE_OR_RULE,
    list_items,
    may_have_markup,
    separator_in,
    without_markup,
)
from captioner.data.caption_files.reader import read_source, shape_of
from captioner.data.caption_files.shapes import tables
from captioner.data.caption_files.shapes.layout import Layout, find_layout
from captioner.data.caption_files.source import Source
from extract.base.errors import CaptionerError
from extract.store import KeyMatcher

logger = logging.getLogger(__name__)

Group = tuple[str, ...]  # sentences about one scene

_LARGEST_GROUP = 20  # lines between blank ones; a longer run is a list, not one scene's captions
_NOT_A_WORD = re.compile(r"\W+")
_MARKDOWN = re.compile(rf"#+ .*|{FENCE_OR_RULE.pattern}")
_PARTS = re.compile(r'[.!?;|:,"“”](?!$)|^\S*\d ')  # punctuation inside a line, or an id
_MOST_PARTS = 8  # of one caption
_ROW = re.compile(rf"\S\t+\S|\w{IMAGE_SUFFIX}\b")  # of a table that was joined to the sentences
_QUANTITY = r"^\d{1,3}(?!\d)[^\s.:]* (?!an? |the )[a-z]"  # "2 dogs run" begins with no id.
_CELLS = r"[\t|]|[,;][^\s\d]|^\d+[,;]|://"  # In prose, a space follows each comma.


def read_unpaired(
    path: Path, images: Iterable[CaptionedImage], columns: Columns | None = None
) -> list[Group]:
    """The groups of sentences in `path`, but for those that are about `images`, of every split.

    One held-out caption, or a held-out image's name, is enough to leave out a whole group.
    The caption file's `columns` are taken here too, if this file has them.
    """
    images = list(images)
    held_out = {image.name for image in images if image.split in ("val", "test")}
    matcher = KeyMatcher(dict.fromkeys(image.name for image in images))
    known = {_letters(text) for image in images for text in image.captions}
    unseen = {_letters(text) for i in images if i.name in held_out for text in i.captions} - {""}

    def is_new(name: str, group: Group) -> bool:
        if name and kind_of(name) != "number" and not held_out.isdisjoint(matcher.match(name)):
            return False
        whole = [*map(_letters, group)]
        parts = (part for text in group if _PARTS.search(text) for part in _passages(text))
        if not unseen.isdisjoint([*whole, *parts]):
            return False
        return 2 * sum(map(known.__contains__, whole)) < len(group)

    groups = _read_groups(path, columns or Columns())
    kept = [group for name, group in groups if is_new(name, group)]
    if repeated := len(groups) - len(kept):
        logger.info("%s: %d group(s) repeat an image's captions, and are left out", path, repeated)
    if not kept:
        raise CaptionerError(f"{path}: has no sentences but those that your images have already")
    sentences = sum(map(len, kept))
    logger.info(
        "%s: %s sentences without images, in %s groups", path, f"{sentences:,}", f"{len(kept):,}"
    )
    return kept


def _read_groups(path: Path, columns: Columns) -> list[tuple[str, Group]]:
    """Each with its image's name, if it has one."""
    source, into = Source(path), Collector(path, columns, needs_images=False)
    if not path.is_dir() and _is_one_column(source, into):
        if path.suffix.lower() not in (".csv", ".tsv"):
            return [("", group) for group in _read_lines(source)]
        into.chosen = Columns()
        tables.read_table(source.text.split("\n"), Layout(",", 0, ["text"]), into)
        return [("", image.captions) for image in into.finish() if image.captions]
    try:
        images = read_source(into).images
    except CaptionerError as error:
        if not isinstance(error.__cause__, NoSuchColumnError):
            raise
        return _read_groups(path, Columns())
    split = "train" if any(image.split for image in images) else None
    if others := sum(image.split != split for image in images):
        logger.info("%s: %d image(s) are not in its train split, and are left out", path, others)
    return [(i.name, i.captions) for i in images if i.captions and i.split == split]


def _is_one_column(source: Source, into: Collector) -> bool:
    """Whether the lines are mere sentences, with no header and no names or ids beside them."""
    if shape_of(source) is not tables:
        return False
    lines = [line for line in source.first_lines if not FENCE_OR_RULE.fullmatch(line)]

    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line)) for line in lines) > len(lines)

    is_table = source.path.suffix.lower() in (".csv", ".tsv")
    headings = re.split("[\n\t,;|]", "\n".join(lines if is_table else lines[:1]))
    if mostly(rf"{IMAGE_SUFFIX}\b") or any(map(names_a_caption, headings)):
        return False
    if tables.has_keyed_lines(source):
        return mostly(_QUANTITY)
    return not (mostly(_CELLS) and (is_table or find_layout(lines, "\t,;|", into)))


def _read_lines(source: Source) -> list[Group]:
    separator, others = separator_in(source.first_lines), 0
    blocks: list[list[str]] = [[]]
    for number, line in enumerate(list_items(source.text.split("\n")), 1):
        if separator or not line.strip():
            blocks.append([])
        for part in re.split(separator, line) if separator else [line]:
            try:
                text = clean_caption(part)
                text = without_markup(text) if may_have_markup(text) else text
            except EntryError as error:
                raise error.at(source.path, f"line {number}") from error
            is_row = ("\t" in part or "." in text[:-1]) and _ROW.search(part)
            if text in NO_VALUE or is_row or (not text[0].isalpha() and _MARKDOWN.fullmatch(text)):
                others += bool(text)
            else:
                blocks[-1].append(text)
    if others:
        logger.info("%s: left out %d heading(s), row(s) or placeholder(s)", source.path, others)
    blocks = [block for block in blocks if block]
    if len(blocks) > 1 and max(map(len, blocks)) <= _LARGEST_GROUP:
        return [tuple(block) for block in blocks]
    return [(sentence,) for block in blocks for sentence in block]


def _passages(line: str) -> Iterator[str]:
    """The letters between any two marks: a caption may stand among labels, cells or sentences."""
    parts = [*map(_letters, _PARTS.split(line))]
    for start in range(len(parts)):
        yield from accumulate(parts[start : start + _MOST_PARTS])


def _letters(sentence: str) -> str:
    return _NOT_A_WORD.sub("", sentence).casefold()
