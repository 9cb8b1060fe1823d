"""Whether the images to score are ones that a run has seen."""

import logging
import operator
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import TypedDict

from captioner.runs.images import Fingerprint, ImageSet, RunImages
from extract.base.errors import CaptionerError, examples

logger = logging.getLogger(__name__)


class Seen(TypedDict):
    """Counts of images, each in at most one. They are None where no run has a record."""

    training: int | None
    validation: int | None
    namesakes: int | None  # have the key of a seen image, but other content and other captions
    unchecked: list[str]  # runs that have no record; with any, the counts may be too low


def check_leakage(
    runs: Sequence[Path], images: Sequence[Fingerprint], split: str, *, allow_seen: bool
) -> Seen:
    """Count what any of `runs` has seen. Such images are not called `test` unless allowed."""
    known = reduce(operator.or_, map(RunImages.read, runs))
    unchecked = list(known.unrecorded)
    if unchecked:
        logger.warning(
            "cannot check whether these images were seen in training: there is no record of those "
            "that %s trained on",
            " and ".join(unchecked),
        )
    if not known.train:
        return Seen(training=None, validation=None, namesakes=None, unchecked=unchecked)

    train, val = ImageSet(known.train), ImageSet(known.val)
    trained = [image.key for image in images if image in train]
    validated = [image.key for image in images if image in val and image not in train]
    fresh = (image.key for image in images if image not in train and image not in val)
    namesakes = sum(train.has_name(key) or val.has_name(key) for key in fresh)

    wrongly_seen = {
        "train": {},
        "val": {"training": trained},
        "test": {"training": trained, "validation": validated},
    }[split]
    if leaks := [
        f"{len(keys):,} in {use} ({examples(keys)})" for use, keys in wrongly_seen.items() if keys
    ]:
        message = (
            f"{' + '.join(map(str, runs))}: has seen some of the {len(images):,} images of this "
            f"{split} split: {' and '.join(leaks)}"
        )
        if split == "test" and not allow_seen:
            raise CaptionerError(f"{message}; leave them out, or pass --allow-seen to score them")
        logger.warning("%s; the scores are too high", message)
    return Seen(
        training=len(trained), validation=len(validated), namesakes=namesakes, unchecked=unchecked
    )


def describe_seen(seen: Seen) -> str:
    """For people, to follow the number of images scored."""
    unchecked = " and ".join(seen["unchecked"])
    if seen["training"] is None:
        return f"cannot check for images seen in training ({unchecked}: no record)"
    text = f"{seen['training']:,} seen in training, {seen['validation']:,} in validation"
    if seen["namesakes"]:
        text += f"; {seen['namesakes']:,} other pictures have the name of a seen one"
    return f"{text}; cannot check those of {unchecked} (no record)" if unchecked else text
