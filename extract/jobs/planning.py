"""Giving each image file its key, and finding what a store still lacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from extract.archives.members import Member
from extract.archives.reading import on_disk
from extract.base.bulk import collector_paused
from extract.base.errors import ExtractError
from extract.images.finding import FoundImage
from extract.store import FeatureStore, KeyMatcher, Origin
from extract.store.matching import as_key
from extract.store.origins import Version, read_stamps, version_of

_MOVE_SAMPLE = 32  # files compared to recognise a moved folder


@dataclass(frozen=True)
class PlannedImage:
    key: str
    path: Path
    source: int
    relative: str
    member: Member | None = None


@dataclass(frozen=True)
class Plan:
    sources: list[Path]  # the store's image folders from now on
    images: int
    todo: dict[str, list[PlannedImage]]  # by each view that lacks any
    stamps: dict[str, Version]  # the store's from now on, if any is new


@collector_paused()
def plan_extraction(store: FeatureStore, found: Sequence[FoundImage], views: Sequence[str]) -> Plan:
    entries = (entry for view in store.views for entry in store.entries(view).values())
    origins = {entry.key: entry.origin for entry in entries if entry.origin}
    stamps = read_stamps(store.path)
    seen = {was.stamp: was.digest for each in (stamps, origins) for was in each.values()}
    noted = set(seen)

    def version(image: FoundImage) -> Version:
        now = version_of(image.place, seen)
        seen[now.stamp] = now.digest
        return now

    sources = _updated_sources(store.sources, origins, found, version)
    keys = _assign_keys(store, sources, origins, found, version)
    source_of = {folder: index for index, folder in enumerate(sources)}
    todo: dict[str, list[PlannedImage]] = {view: [] for view in views}
    restamped = {}
    for key, image in keys.items():
        now = version(image) if key in origins else Version()
        for view in views:
            entry = store.entries(view).get(key)
            if not (entry and entry.origin and entry.origin.digest == now.digest):
                place = source_of[image.folder], image.relative, image.member
                todo[view].append(PlannedImage(key, image.path, *place))
            elif now.stamp not in noted:
                restamped[key] = now
    todo = {view: images for view, images in todo.items() if images}
    return Plan(sources, len(keys), todo, restamped and stamps | restamped)


def _updated_sources(
    known: list[Path],
    origins: dict[str, Origin],
    found: Sequence[FoundImage],
    version: Callable[[FoundImage], Version],
) -> list[Path]:
    """A new folder takes the place of an old one whose files have all left, if it has them now."""
    given: dict[Path, dict[str, FoundImage]] = defaultdict(dict)
    for image in found:
        given[image.folder][image.relative] = image
    held: dict[int, list[Origin]] = defaultdict(list)
    for origin in origins.values():
        held[origin.source].append(origin)
    vacated = {
        index: {origin.path: origin for origin in files}
        for index, files in held.items()
        if known[index] not in given
        and not any(on_disk(known[index] / o.path).exists() for o in files)
    }
    sources, in_use = list(known), {known[index] for index in held}
    for folder in (folder for folder in given if folder not in in_use):
        for index, files in vacated.items():
            sample = sorted(given[folder].keys() & files.keys())[:_MOVE_SAMPLE]
            same = sum(version(given[folder][n]).digest == files[n].digest for n in sample)
            if same and 2 * same >= len(sample):
                sources[index] = folder
                del vacated[index]
                break
    listed = set(sources)
    return sources + [folder for folder in given if folder not in listed]


def _assign_keys(
    store: FeatureStore,
    sources: list[Path],
    origins: dict[str, Origin],
    found: Sequence[FoundImage],
    version: Callable[[FoundImage], Version],
) -> dict[str, FoundImage]:
    key_of_path = {sources[origin.source] / origin.path: key for key, origin in origins.items()}
    keys = {key_of_path[image.path]: image for image in found if image.path in key_of_path}
    new = [image for image in found if image.path not in key_of_path]
    imported = KeyMatcher({key: None for key in store if key not in origins})
    # Counted over old images too, so that a resumed run picks the keys of an undisturbed one.
    namesakes = Counter(as_key(image.relative) for image in found)
    for image in new:
        name = as_key(image.relative)
        if len(matches := imported.match(name)) == 1:
            if rival := keys.get(matches[0]):
                raise ExtractError(
                    f"{image.given} and {rival.given} both match the imported id {matches[0]}"
                )
            keys[matches[0]] = image
            continue
        for key in _candidate_keys(image, plain=namesakes[name] == 1):
            is_copy = key in origins and version(image).digest == origins[key].digest
            if key not in keys and (key not in store or is_copy):
                keys[key] = image
                break
    # As found, which is the order in which an archive is read in one pass.
    key_of = {id(image): key for key, image in keys.items()}
    return {key_of[id(image)]: image for image in found}


def _candidate_keys(image: FoundImage, *, plain: bool) -> Iterator[str]:
    """`001.jpg`, then `val/001.jpg` and so on up the tree, then numbered."""
    if plain:
        yield as_key(image.relative)
    folders = image.folder.parts[1:]
    for depth in range(1, len(folders) + 1):
        yield as_key("/".join([*folders[-depth:], image.relative]))
    for number in range(2, 1 << 32):  # such as one name spelt in both NFC and NFD
        yield as_key(f"{number}/{image.relative}")
