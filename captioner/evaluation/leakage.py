"""Whether the images to score are ones that a run has seen."""

import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from captioner.runs import RunFolder
from captioner.runs.images import Fingerprint, RunImages
from extract.base.errors import CaptionerError, examples
from extract.base.paths import printable

logger = logging.getLogger(__name__)

UNKNOWN_MAKER = "cannot check whether the maker of a results file had seen these images"


def check_leakage(
    runs: Sequence[RunFolder],
    images: Mapping[Fingerprint, Sequence[str]],
    split: str,
    *,
    allow_seen: bool,
) -> dict[str, Any]:
    """What any of `runs` has `seen`, and the `leakage` that every table of these scores tells of.

    `images` has each one's captions, which a run may have read without the picture. Each image is
    counted once at most; `namesakes` have only the key of a seen one. The counts are None where no
    run has a record, and the leakage is None if there is known to be none.
    """
    known = reduce(operator.or_, (RunImages.read(run.path) for run in runs))
    doubts = [f"cannot check for images seen by {name} (no record)" for name in known.unrecorded]
    for name in known.unrecorded_text:
        doubts.append(f"cannot check whether {name} read these captions as --text (no record)")
    for doubt in doubts:
        logger.warning("%s", doubt)

    uses = {image.key: known.use_of(image, texts) for image, texts in images.items()}
    trained = [key for key, use in uses.items() if use == "train"]
    validated = [key for key, use in uses.items() if use == "val"]
    namesakes = sum(known.has_name(key) for key, use in uses.items() if not use)

    wrongly_seen = {
        "train": {},
        "val": {"training": trained},
        "test": {"training": trained, "validation": validated},
    }[split]
    if leaks := [
        f"{len(keys):,} in {use} ({examples(keys)})" for use, keys in wrongly_seen.items() if keys
    ]:
        message = (
            f"{' + '.join(str(run.path) for run in runs)}: has seen some of the {len(images):,} "
            f"images of this {split} split: {' and '.join(leaks)}"
        )
        if split == "test" and not allow_seen:
            raise CaptionerError(f"{message}; leave them out, or use `evaluate --allow-seen`")
        logger.warning("%s; the scores are too high", message)
        count = sum(map(len, wrongly_seen.values()))
        doubts.insert(0, f"the scores are too high, since {count:,} of the images were seen")
    counts = {"training": len(trained), "validation": len(validated), "namesakes": namesakes}
    seen: dict[str, Any] = counts if known.train else dict.fromkeys(counts)
    return {"seen": seen | {"unchecked": [*known.unrecorded]}, "leakage": "; ".join(doubts) or None}


def joined_leakage(records: Iterable[Mapping[str, Any]]) -> str | None:
    """Of several evaluations that make one row of a table."""
    return "; ".join(dict.fromkeys(filter(None, (r["leakage"] for r in records)))) or None


def describe_seen(record: Mapping[str, Any]) -> str:
    """For people, to follow the number of images scored. `record` has what was checked."""
    seen, parts = record.get("seen"), []
    if seen and seen["training"] is not None:
        parts.append(f"{seen['training']:,} seen in training, {seen['validation']:,} in validation")
        if seen["namesakes"]:
            parts.append(f"{seen['namesakes']:,} other pictures have the name of a seen one")
    return printable("; ".join(filter(None, [*parts, record["leakage"]])))
