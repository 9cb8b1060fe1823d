"""Fetching and unpacking public data sets and word vectors."""

import logging
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from extract.base.errors import CaptionerError, ExtractError, SettingsError
from extract.base.fetch import fetch
from extract.base.files import staging_folder
from extract.base.outputs import claim_output
from extract.base.progress import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Archive:
    name: str
    part: str
    folders: tuple[str, ...]  # the addresses that hold it, the publisher's first
    members: tuple[str, ...]  # the files or folders that are taken from it
    digests: dict[str, str]  # as recorded by other toolkits, not by the publishers
    place: str = ""  # of its one member in the data set's folder, if not under its own name


def _coco_images(split: str, part: str, md5: str) -> Archive:
    folders, place = (f"{_COCO}/zips",), f"{part}/{split}"
    return Archive(f"{split}.zip", part, folders, (split,), {"md5": md5}, place)


_COCO = "http://images.cocodataset.org"
_FLICKR8K = (
    "http://nlp.cs.illinois.edu/HockenmaierGroup/Framing_Image_Description",
    "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k",
)
_ON_REQUEST = "test-images"  # the one part that is left out unless named

DATA_SETS = {
    "coco": (
        Archive(
            "caption_datasets.zip",
            "captions",
            ("https://cs.stanford.edu/people/karpathy/deepimagesent",),
            ("dataset_coco.json",),
            {"sha256": "4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817"},
        ),
        Archive(
            "annotations_trainval2014.zip",
            "captions",
            (f"{_COCO}/annotations",),
            ("annotations/captions_train2014.json", "annotations/captions_val2014.json"),
            {"md5": "0a379cfc70b0e71301e0f377548639bd"},
        ),
        _coco_images("val2014", "images", md5="a3d79f5ed8d289b7a7554ce06a5782b3"),
        _coco_images("train2014", "images", md5="0da8c0bd3d6becc4dcb32757491aca88"),
        Archive(
            "image_info_test2014.zip",
            _ON_REQUEST,
            (f"{_COCO}/annotations",),
            ("annotations/image_info_test2014.json",),
            {"md5": "25304cbbafb2117fb801c0f7218fdbba"},
        ),
        _coco_images("test2014", _ON_REQUEST, md5="04127eef689ceac55e3a572c2c92f264"),
    ),
    "flickr8k": (
        Archive(
            "Flickr8k_text.zip",
            "captions",
            _FLICKR8K,
            ("Flickr8k.token.txt", *(f"Flickr_8k.{s}Images.txt" for s in ("train", "dev", "test"))),
            {"md5": "bf6c1abcb8e4a833b7f922104de18627"},
        ),
        Archive(
            "Flickr8k_Dataset.zip",
            "images",
            _FLICKR8K,
            ("Flicker8k_Dataset",),  # The zip spells it so.
            {"md5": "f18a1e2920de5bd84dae7cf08ec78978"},
            place="images",
        ),
    ),
    "glove": (
        Archive(
            "glove.6B.zip",
            "vectors",
            ("https://nlp.stanford.edu/data", "https://downloads.cs.stanford.edu/nlp/data"),
            ("glove.6B.300d.txt",),
            {"md5": "056ea991adb4740ac6bf1b6d9b50408b"},
        ),
    ),
}


@dataclass(frozen=True)
class DownloadResult:
    folder: Path
    added: list[Path]
    present: list[Path]  # already there, and left as they were


def download_data_set(
    name: str, out: Path, parts: Sequence[str] = (), mirror: str | None = None, verify: bool = True
) -> DownloadResult:
    """Put what `out` lacks of a data set there. An interrupted call resumes when repeated.

    A zip that already lies in `out` is used and kept. `mirror` is the address of a folder that
    holds the same zips, to use instead of the publishers'.
    """
    archives = _choose(name, parts)
    result = DownloadResult(out, [], [])
    with claim_output(out, kind="folder"):
        for archive in archives:
            places = {member: out / (archive.place or member) for member in archive.members}
            lacking = {member: place for member, place in places.items() if not _is_filled(place)}
            own_copy, download = out / archive.name, out / f".{archive.name}"
            if lacking:
                path = own_copy if own_copy.exists() else download
                _fetch(archive, path, (mirror,) if mirror else archive.folders, verify)
                try:
                    _unpack(path, archive.name, lacking)
                except CaptionerError:
                    download.unlink(missing_ok=True)  # or the next call would trust it
                    raise
            download.unlink(missing_ok=True)
            result.added.extend(lacking.values())
            result.present.extend(places[member] for member in places if member not in lacking)
    return result


def _choose(name: str, parts: Sequence[str]) -> list[Archive]:
    known = dict.fromkeys(archive.part for archive in DATA_SETS[name])
    if unknown := [part for part in parts if part not in known]:
        raise SettingsError(f"{name} has no part {unknown[0]!r}; choose from {', '.join(known)}")
    wanted = parts or [part for part in known if part != _ON_REQUEST]
    return [archive for archive in DATA_SETS[name] if archive.part in wanted]


def _is_filled(place: Path) -> bool:
    return any(place.iterdir()) if place.is_dir() else place.exists()


def _fetch(archive: Archive, path: Path, folders: Sequence[str], verify: bool) -> None:
    for folder in folders:
        try:
            fetch(f"{folder.rstrip('/')}/{archive.name}", path, **archive.digests if verify else {})
            return
        except ExtractError as error:
            if path.exists():
                raise
            if folder == folders[-1]:
                raise ExtractError(
                    f"{error}. If you can get {archive.name} elsewhere, put it in {path.parent} "
                    "or pass --mirror"
                ) from error
            logger.warning("%s; trying the next address", error)


def _unpack(path: Path, label: str, places: dict[str, Path]) -> None:
    """Move each named file or folder of the zip to its place, once all are whole."""
    try:
        with zipfile.ZipFile(path) as archive, staging_folder(path) as staging:
            members = _wanted(archive, label, places)
            needed, free = sum(m.file_size for m in members), shutil.disk_usage(staging).free
            if needed > free:
                raise ExtractError(
                    f"{path.parent}: unpacking {label} takes {needed / 1e9:.1f} GB, but only "
                    f"{free / 1e9:.1f} GB are free; make room and run again"
                )
            for member in counted(members, f"Unpacking {label}", unit="files"):
                archive.extract(member, staging)  # It makes no links, whatever the zip says.
            for name, place in places.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(place)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise CaptionerError(f"{label}: not a readable zip file ({error})") from error


def _wanted(archive: zipfile.ZipFile, label: str, names: Iterable[str]) -> list[zipfile.ZipInfo]:
    for member in archive.namelist():
        path = PureWindowsPath(member)  # which takes both kinds of slash as separators
        if path.anchor or ".." in path.parts:
            raise CaptionerError(f"{label}: refused, as its entry {member!r} leaves the folder")
    members = []
    for name in names:
        found = [m for m in archive.infolist() if PurePosixPath(m.filename).is_relative_to(name)]
        if not found:
            raise CaptionerError(f"{label}: holds no {name}, so it is not the published archive")
        members += found
    return members
