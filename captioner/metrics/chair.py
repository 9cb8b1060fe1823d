"""CHAIR (Rohrbach et al. 2018): how often captions name a COCO object that is not there."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from captioner.data.caption_files import CaptionedImage
from captioner.metrics.coco_objects import object_called, objects_in
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike, as_paths
from extract.base.progress import activity
from extract.base.text_files import parse_json, read_text

logger = logging.getLogger(__name__)

KEYS = ("CHAIRs", "CHAIRi")

_Annotated = tuple[Any, set[str]]  # an image's id, and its objects


class Chair(Metric):
    """An object is there if a reference names it, or if one of COCO's `instances` files has it."""

    name = "chair"

    def __init__(self, instances: PathLike | Iterable[PathLike] = ()) -> None:
        self.inputs = as_paths(instances)
        self.needs_references = not self.inputs

    def prepare(self, scored: ImageSet) -> Scorer:
        present = {
            image.image_id: {found for text in image.captions for _, found in objects_in(text)}
            for image in scored.images
        }
        sources = ["references"] if any(image.captions for image in scored.images) else []
        if self.inputs:
            sources.insert(0, "instances")
            for image, objects in self._annotated_objects(scored.images).items():
                present[image] |= objects
        about = {"chair_objects": " and ".join(sources), "instances": [*map(str, self.inputs)]}
        return partial(_score, present, about)

    @cached_property
    def _by_file_name(self) -> dict[str, _Annotated]:
        return {name: i for path in self.inputs for name, i in _read_instances(path).items()}

    def _annotated_objects(self, images: Sequence[CaptionedImage]) -> dict[Any, set[str]]:
        from extract.store import KeyMatcher

        annotated = self._by_file_name
        matcher = KeyMatcher(dict.fromkeys(annotated))
        by_id = {str(image_id): [name] for name, (image_id, _) in annotated.items()}
        objects, lacking = {}, []
        for image in images:
            # An id alone decides only where it is the name: other data sets count from 0 too.
            names = by_id.get(image.name) or matcher.match(image.name)
            if len(names) == 1:
                objects[image.image_id] = annotated[names[0]][1]
            else:
                lacking.append(image.name)
        if lacking:
            raise CaptionerError(
                f"{', '.join(map(str, self.inputs))}: {len(lacking):,} of the {len(images):,} "
                f"images are not listed, or not just once ({examples(lacking)}); repeat "
                "--instances for each file that they are in"
            )
        return objects


def _score(present: Mapping[Any, set[str]], about: dict[str, Any], captions: NBest) -> Scores:
    per_image, rows = {}, []
    for image, (caption, *_) in captions.items():
        named = objects_in(caption)
        absent = [words for words, found in named if found not in present[image]]
        rows.append((len(absent), len(named)))
        per_image[image] = {
            "CHAIRs": float(bool(absent)),
            "CHAIRi": len(absent) / max(1, len(named)),
            "hallucinated": absent,
        }
    counts = np.array(rows)  # [images, 2]
    overall = {
        "CHAIRs": float(np.mean(counts[:, 0] > 0)),
        "CHAIRi": float(ratio(counts.sum(axis=0))),
    }
    summary = {"chair_mentions": int(counts[:, 1].sum()), **about}
    return Scores(overall, per_image, statistics={"chair": counts}, summary=summary)


def ratio(statistics: np.ndarray) -> np.ndarray:
    """[..., 2] sums and counts, such as mentions of absent objects and of any, to [...] scores."""
    return statistics[..., 0] / np.maximum(1, statistics[..., 1])


@collector_paused()
def _read_instances(path: Path) -> dict[str, _Annotated]:
    with activity(f"Reading {path.name}"):
        document = parse_json(read_text(path), path)
    try:
        names = {category["id"]: str(category["name"]) for category in document["categories"]}
        objects: dict[Any, set[str]] = {image["id"]: set() for image in document["images"]}
        for annotation in document["annotations"]:
            objects[annotation["image_id"]].add(names[annotation["category_id"]])
        files = {image["id"]: str(image["file_name"]) for image in document["images"]}
    except (KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "it has another shape"
        raise CaptionerError(
            f"{path}: not a COCO instances file, such as instances_val2014.json: {cause}"
        ) from error
    known = {name: found for name in names.values() if (found := object_called(name))}
    if not known:
        raise CaptionerError(f"{path}: none of its categories is one of COCO's 80 objects")
    if others := [name for name in names.values() if name not in known]:
        logger.warning(
            "%s: CHAIR lacks %d of its categories (%s)", path, len(others), examples(others)
        )
    return {
        files[image]: (image, {known[name] for name in found if name in known})
        for image, found in objects.items()
    }
