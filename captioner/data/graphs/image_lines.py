"""JSON Lines files that say something of each image: relations, and sentence graphs."""

import logging
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from captioner.data.matching import ImagePaths
from extract.base.errors import CaptionerError, examples
from extract.base.progress import counted
from extract.base.text_files import parse_json, read_text
from extract.store import FeatureStore, KeyMatcher

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def read_image_lines(
    path: Path, parse: Callable[[dict[str, Any], int], Item]
) -> dict[str, list[tuple[int, Item]]]:
    """By image, its lines' numbers and what `parse` makes of them, which may raise ValueError."""
    found = defaultdict(list)
    for number, line in enumerate(counted(read_text(path).split("\n"), f"Reading {path.name}"), 1):
        if not line.strip():
            continue
        record = parse_json(line, path, number)
        try:
            image = record.get("image") if isinstance(record, dict) else None
            if type(image) not in (str, int):
                raise ValueError('each line must be an object with an "image", a name or an id')
            found[str(image).strip()].append((number, parse(record, number)))
        except ValueError as error:
            raise CaptionerError(f"{path}, line {number}: {error}") from error
    if not found:
        raise CaptionerError(f"{path}: is empty")
    return dict(found)


def by_key(
    lines: Mapping[str, list[tuple[int, Item]]],
    path: Path,
    store: FeatureStore,
    wanted: Collection[str],
) -> dict[str, list[Item]]:
    """Those of the `wanted` keys, each of which must have a line."""
    matcher, unknown = KeyMatcher(ImagePaths(store)), []
    found: dict[str, list[Item]] = defaultdict(list)
    for name, items in lines.items():
        keys = matcher.match(name)
        if len(keys) > 1:
            raise CaptionerError(f"{path}, line {items[0][0]}: {name} could be {examples(keys)}")
        if keys:
            found[keys[0]] += [item for _, item in items]
        else:
            unknown.append(name)
    if missing := [key for key in wanted if key not in found]:
        raise no_line_for(missing, path)
    if unknown:
        logger.warning(
            "%s: %d image(s) are not in %s (%s)", path, len(unknown), store.path, examples(unknown)
        )
    return {key: found[key] for key in wanted}


def no_line_for(images: Collection[str], path: Path) -> CaptionerError:
    return CaptionerError(
        f"{path}: has no line for {len(images):,} image(s) ({examples(images)}); "
        'for one that has no relations, write a line with "relations": []'
    )


def listed(record: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(values := record.get(name), list):
        raise ValueError(f'"{name}" must be a list')
    return values


def as_label(value: Any, role: str) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{role} must be text, not {reprlib.repr(value)}")
    return " ".join(unicodedata.normalize("NFKC", value).lower().split())
