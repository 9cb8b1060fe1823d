"""Results files, which have one caption an image. We write COCO's, and read any shape."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from captioner.data.caption_files import CaptionedImage, CaptionFile, Columns, ImageId
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.reader import read_source
from captioner.metrics.contract import Scores
from extract.base.errors import CaptionerError, examples
from extract.base.files import atomic_write

Result = TypeVar("Result")


def write_results(path: Path, captions: Mapping[Any, str], scores: Scores | None = None) -> None:
    """What pycocotools' `loadRes` and COCO's server read. With `scores`, each entry has its own."""
    rows = scores.per_image if scores else {key: {} for key in captions}
    entries = ({"image_id": key, "caption": captions[key], **row} for key, row in rows.items())
    with atomic_write(Path(path)) as file:
        file.write(("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n").encode("ascii"))


def read_results(path: Path, column: str | None, metrics: Iterable[Any]) -> list[CaptionedImage]:
    """Images with one caption, which may be empty. Diversity may have several, best first."""
    file = read_source(Collector(path, Columns(caption=column), results=True))
    ids = [image.image_id for image in file.images for _ in image.captions]
    if not ids:
        raise CaptionerError(f"{path}: there are no captions to score")
    if "diversity" not in (getattr(metric, "name", metric) for metric in metrics):
        _refuse_duplicates(ids, path, ", or n-best lists if the metrics include diversity")
    elif len(ids) == len(file.images) and not column:
        with suppress(CaptionerError):  # Only the JSON of `caption --n-best` has this column.
            file = read_source(Collector(path, Columns(caption="candidates.caption"), results=True))
    return [image for image in file.images if image.captions]


def match_results(
    results: Mapping[ImageId, Result], source: CaptionFile, path: Path
) -> dict[ImageId, Result]:
    """The results under the ids of `source`. One may give its image's name, file name or stem."""
    ids = dict.fromkeys(image.image_id for image in source.images)
    if results.keys() <= ids.keys():
        return dict(results)
    from extract.store import KeyMatcher

    by_name = defaultdict(list)
    for image in source.images:
        for name in {image.name, _without_query(image.name)}:
            by_name[name].append(image.image_id)
    matcher = KeyMatcher(dict.fromkeys(by_name))
    pairs, extra = [], []
    for key, caption in results.items():
        named = {key} if key in ids else {i for n in matcher.match(str(key)) for i in by_name[n]}
        # A number is an id where images have such ids, not the name of another image's file.
        found = [image for image in named if image == key or str in (type(key), type(image))]
        if len(found) > 1:
            raise CaptionerError(
                f"{path}: {key} could be any of {examples(sorted(found, key=str))}"
            )
        if found:
            pairs.append((found[0], caption))
        else:
            extra.append(key)
    _refuse_duplicates([image for image, _ in pairs], path)
    if extra:
        raise CaptionerError(
            f"{path}: {len(extra):,} extra image id(s) of {len(results):,} ({examples(extra)}) are "
            f"not in {source.path}, which has {examples(ids)}"
        )
    return dict(pairs)


def _without_query(name: str) -> str:
    """`a b.jpg` is what a download of `https://shop.org/a%20b.jpg?v=1` is called."""
    return unquote(name.partition("?")[0]) if "://" in name or "?" in name else name


def _refuse_duplicates(ids: list[ImageId], path: Path, otherwise: str = "") -> None:
    if repeated := [image for image, count in Counter(ids).items() if count > 1]:
        raise CaptionerError(
            f"{path}: duplicate captions for {len(repeated):,} image(s) ({examples(repeated)}); "
            f"a results file has one for each image{otherwise}"
        )
