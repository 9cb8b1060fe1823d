"""Results files, which have one caption an image. We write COCO's, and read any shape."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from captioner.data.caption_files import CaptionedImage, Columns, ImageId
from captioner.data.caption_files.cells import IMAGE_SUFFIX
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.reader import read_source
from captioner.metrics.contract import Scores
from extract.base.errors import CaptionerError, examples
from extract.base.files import atomic_write

Result = TypeVar("Result")


def write_results(path: Path, captions: Mapping[Any, str]) -> None:
    """Write, atomically, what pycocotools' `loadRes` and COCO's test server read."""
    _write_list(path, ({"image_id": key, "caption": text} for key, text in captions.items()))


def write_per_image(path: Path, captions: Mapping[Any, str], scores: Scores) -> None:
    """A results file in which each entry also holds that image's scores."""
    rows = scores.per_image.items()
    _write_list(path, ({"image_id": key, "caption": captions[key], **row} for key, row in rows))


def _write_list(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    with atomic_write(Path(path)) as file:
        file.write(("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n").encode("ascii"))


def read_results(
    path: Path, column: str | None = None, n_best: bool = False
) -> list[CaptionedImage]:
    """Images with one caption, which may be empty; with `n_best`, with several, best first."""
    file = read_source(Collector(path, Columns(caption=column), results=True))
    ids = [image.image_id for image in file.images for _ in image.captions]
    if not ids:
        raise CaptionerError(f"{path}: there are no captions to score")
    if not n_best:
        _refuse_duplicates(ids, path, ", or n-best lists if the metrics include diversity")
    elif len(ids) == len(file.images) and not column:
        with suppress(CaptionerError):  # Only the JSON of `caption --n-best` has this column.
            file = read_source(Collector(path, Columns(caption="candidates.caption"), results=True))
    return [image for image in file.images if image.captions]


def match_results(
    results: Mapping[ImageId, Result], images: Sequence[CaptionedImage], path: Path
) -> tuple[dict[ImageId, Result], list[ImageId]]:
    """The results under the ids of `images`, and the ids that fit none of them.

    A result may also give its image's name, file name or stem.
    """
    ids = {image.image_id for image in images}
    if results.keys() <= ids:
        return dict(results), []
    from extract.store import KeyMatcher

    by_name = defaultdict(list)
    for image in images:
        by_name[_without_query(image.name)].append(image.image_id)
    matcher = KeyMatcher(dict.fromkeys(by_name))
    pairs, extra = [], []
    for key, caption in results.items():
        names = [] if key in ids else matcher.match(_without_query(str(key)))
        found = [key] if key in ids else [image for name in names for image in by_name[name]]
        # A number is an id where images have such ids, not the name of another image's file.
        found = [image for image in found if image == key or str in (type(key), type(image))]
        if len(found) > 1:
            raise CaptionerError(f"{path}: {key} could be any of {examples(found)}")
        if found:
            pairs.append((found[0], caption))
        else:
            extra.append(key)
    _refuse_duplicates([image for image, _ in pairs], path)
    return dict(pairs), extra


def _without_query(name: str) -> str:
    """`a b.jpg` is what a download of `https://shop.org/a%20b.jpg?v=1` is called."""
    found = re.match(rf"(?:\w+://)?([^?]*{IMAGE_SUFFIX})(?:[?#]|$)", name)
    return unquote(found[1]) if found and ("://" in name or "?" in name) else name


def _refuse_duplicates(ids: list[ImageId], path: Path, otherwise: str = "") -> None:
    if repeated := [image for image, count in Counter(ids).items() if count > 1]:
        raise CaptionerError(
            f"{path}: duplicate captions for {len(repeated):,} image(s) ({examples(repeated)}); "
            f"a results file has one for each image{otherwise}"
        )
