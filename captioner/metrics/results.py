"""Results files, which have one caption an image: written, read, matched and scored.

We write COCO's, and read any shape of caption file.
"""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from captioner.data.caption_files import CaptionedImage, CaptionFile, Columns, ImageId
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.reader import read_captions, read_source
from captioner.metrics.contract import ImageSet, Scores
from captioner.metrics.frequencies import load_frequencies
from captioner.metrics.scoring import (
    DEFAULT_METRICS,
    Metrics,
    check_metrics,
    listed_by,
    needs_references,
    score_lists,
)
from captioner.text.languages import ENGLISH, language_record
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.files import atomic_write
from extract.base.paths import PathLike

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class ScoredResults:
    captions: dict[ImageId, str]
    references: dict[ImageId, tuple[str, ...]]
    scores: Scores
    record: dict[str, Any]
    """What was scored. A results file does not say how it was decoded, so `decode` is None."""


@collector_paused()
def score_results(
    results: PathLike,
    captions: PathLike | CaptionFile | None = None,
    *,
    split: str | None = None,
    metrics: Metrics = DEFAULT_METRICS,
    frequencies: PathLike | None = None,
    timeout: float | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    results_column: str | None = None,
    language: str = ENGLISH,
    features: PathLike | None = None,
) -> ScoredResults:
    """Score the images that `results` has, as coco-caption does.

    Without `split`, it is the one that all those images are in, if there is one. Images of the
    split that have no result are reported in a warning. Results for unknown images are an error.
    `features` is a store of the images, for a metric that looks at them. `results_column`
    picks one system's captions from a table of several.
    """
    check_metrics(metrics, language)
    need_references = any(map(needs_references, metrics))
    labelled = None if captions else listed_by(metrics)
    if not (captions or labelled) and (need_references or split):
        raise SettingsError("give the references with --captions")
    results = Path(results)
    listed = read_results(results, results_column, metrics)
    if captions is None:
        uncaptioned = [replace(image, captions=()) for image in listed]
        source = labelled or CaptionFile(results, "results", uncaptioned)
    elif isinstance(captions, CaptionFile):
        source = captions
    else:
        source = read_captions(captions, image_column=image_column, caption_column=caption_column)
    lists = match_results({image.image_id: image.captions for image in listed}, source, results)
    if split is None:
        splits = {image.split for image in source.images if image.image_id in lists}
        split = splits.pop() if len(splits) == 1 else None
    expected = source.in_split(split)
    if not (images := [image for image in expected if image.image_id in lists]):
        raise CaptionerError(f"{results}: none of its images is in the {split} split")
    if others := len(lists) - len(images):
        logger.warning("%s: left out %d result(s) outside the %s split", results, others, split)
        lists = {image.image_id: lists[image.image_id] for image in images}
    if need_references and (bare := [image.image_id for image in images if not image.captions]):
        raise CaptionerError(
            f"{source.path}: {len(bare):,} of the images to score have no reference captions "
            f"({examples(bare)}); only COCO's server can score its test sets"
        )
    if missing := [image.image_id for image in expected if image.image_id not in lists]:
        where = f"of the {split} split" if split else f"in {source.path}"
        count = f"{len(missing):,} of the {len(expected):,} images {where} ({examples(missing)})"
        logger.warning("%s is missing %s; the scores are of the others", results, count)
    scored = ImageSet(
        images,
        language,
        Path(features) if features else None,
        lambda: {source.path: [i.captions for i in source.images if i.split == "train"]},
        load_frequencies(frequencies, language) if frequencies else None,
        timeout,
    )
    scores = score_lists(lists, scored, metrics, (results, source.path))
    record = {
        "split": split,
        "images": len(lists),
        "missing": len(missing),
        "decode": None,
        "results": str(results),
        "captions": None if captions is None else str(source.path),
        "frequencies": str(frequencies) if frequencies else None,
        **language_record(language),
        **scores.summary,
    }
    best = {image: texts[0] for image, texts in lists.items()}
    references = {image.image_id: image.captions for image in images if image.captions}
    return ScoredResults(best, references, scores, record)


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
