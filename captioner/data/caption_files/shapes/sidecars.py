"""Images with their captions in files of the same stem, in a folder or a WebDataset's tar."""

import hashlib
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import IMAGE_SUFFIX, EntryError
from captioner.data.caption_files.choosing import choose_roles
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import Column, Record, Roles
from captioner.data.caption_files.markup import list_items
from captioner.data.caption_files.records import read_records
from captioner.data.caption_files.source import Source, with_line_feeds
from extract.archives import tars
from extract.archives.members import Member
from extract.base.errors import CaptionerError
from extract.base.paths import is_image_name
from extract.base.progress import counted
from extract.base.text_files import decode_bytes, parse_json

_SIDECAR = re.compile(r".*\.(?i:txt|text|caption|json)")
_IMAGE = re.compile(rf"(.*){IMAGE_SUFFIX}")
_FIELD = re.compile(r"\.(?=[A-Za-z_.]+\d?$)")  # not the dot of scan.12.jpg
_PARAGRAPHS = re.compile(r"\n\s*\n")
_SEVERAL = "took {} for a caption in {{}} file(s), such as {{}}"


def pair(names: Sequence[str]) -> dict[str, tuple[list[str], str]]:
    """Each sidecar's images and its field: `a.txt` and `a.jpg.txt` are the txt of `a.jpg`."""
    images = defaultdict(list)
    for image in filter(None, map(_IMAGE.fullmatch, names)):
        images[image[0]].append(image[0])
        images[image[1]].append(image[0])
    pairs = {}
    for name in filter(_SIDECAR.fullmatch, names):
        dots = (dot.start() for dot in re.finditer(r"\.", name))
        if end := max((at for at in dots if name[:at] in images), default=None):
            pairs[name] = images[name[:end]], name[end + 1 :].lower()
    return pairs


def pair_apart(names: Sequence[str]) -> dict[str, tuple[list[str], str]]:
    """The same for `text/a.txt` and `images/a.jpg`, or WebDataset's `a.txt` and `a.image.jpg`."""
    images = defaultdict(list)
    for image in filter(_IMAGE.fullmatch, names):
        images[_FIELD.split(image.rpartition("/")[2])[0]].append(image)
    pairs = {}
    for name in filter(_SIDECAR.fullmatch, names):
        *folders, file = name.split("/")
        key, field = _FIELD.split(file, maxsplit=1)
        if apart := {i: [f for f in folders if f not in i.split("/")] for i in images[key]}:
            nearest = min(apart.values(), key=len)
            closest = [image for image, others in apart.items() if len(others) == len(nearest)]
            pairs[name] = closest, ".".join([*nearest[:1], field.lower()])
    return pairs


def read_samples(names: Sequence[str], text_of: Callable[[str], str], into: Collector) -> None:
    """`--image-column` may give the ending of the images' names, such as `image.jpg`."""
    heading = "(file)"
    if _IMAGE.fullmatch(ending := f".{into.chosen.image}"):
        names = [name for name in names if name.endswith(ending) or not _IMAGE.fullmatch(name)]
        heading = ending[1:]
    if not (pairs := pair(names) or pair_apart(names)) and names:
        raise CaptionerError(f"{into.path}: holds no image with a .txt or .json of the same stem")
    samples: dict[str, dict[str, str]] = {name: {} for name in filter(_IMAGE.fullmatch, names)}
    for name, (images, field) in pairs.items():
        if len(images) > 1:
            raise CaptionerError(
                f"{into.path}: {name} could be for {' or '.join(images[:3])}; "
                "--image-column takes the ending of the right names, such as png"
            )
        if (other := samples[images[0]].setdefault(field, name)) != name:
            raise CaptionerError(f"{into.path}: {images[0]} has both {other} and {name}")
    for name in names:
        if samples.get(name) == {}:
            into.note("left out {} image(s) with no caption file beside them, such as {}", name)
        elif name.endswith((".txt", ".caption")) and name not in pairs:
            into.note("left out {} text file(s) with no image beside them, such as {}", name)
    records = [
        (image, {heading: image, **_fields(files, text_of, into)})
        for image, files in counted(samples.items(), "Reading captions", unit="images")
        if files
    ]
    read_records(records, "image", into, _choose)


def _fields(files: dict[str, str], text_of: Callable[[str], str], into: Collector) -> Record:
    """The JSON beside a plain caption is opened only if the user points into it."""
    plain = {field: name for field, name in files.items() if not field.endswith("json")}
    fields: Record = {}
    for field, name in (files if into.chosen != Columns() or not plain else plain).items():
        if field not in plain:
            fields[field] = parse_json(text_of(name), Path(into.path, name))
            continue
        text, chosen = with_line_feeds(text_of(name)).strip(), into.chosen.caption
        lines = [line for line in text.split("\n") if line.strip()]
        if into.whole or chosen == f"{field}.lines":
            field, is_whole = field if into.whole else f"{field}.lines", into.whole
        elif (is_whole := _PARAGRAPHS.search(text) is not None) or lines[1:]:
            how, other = ("all paragraphs", "lines") if is_whole else ("each line", "whole")
            into.note(_SEVERAL.format(how), f"{name}; or give --caption-column {field}.{other}")
        fields[field] = text if is_whole else list_items(lines)
    return fields


def _choose(columns: list[Column], into: Collector) -> Roles:
    name, *fields = columns
    plain = [column for column in fields if not str(column.keys[0]).endswith("json")]
    if len(plain) > 1 and not into.chosen.caption:
        listed = " and ".join(repr(column.name) for column in plain)
        raise EntryError(f"both {listed} could be the caption; choose with --caption-column")
    return choose_roles(columns, into, Columns(name.name, plain[0].name if plain else None))


def recognises(source: Source) -> bool:
    if source.head.startswith(b"\x1f\x8b"):
        try:
            return tarfile.is_tarfile(source.path)
        except EOFError:
            return True  # to be called damaged
    is_tar = source.head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in source.head[:257]
    return is_tar or source.head == bytes(tarfile.BLOCKSIZE)  # one that is empty


def read(source: Source, into: Collector) -> str:
    """In one pass that keeps no image."""
    members, sidecars = _scan(source.path)
    if not members:
        into.note("found nothing in {} shard(s), such as {}", source.path.name)
    into.images_in(source.path, members.values())
    read_samples([*members], lambda n: decode_bytes(sidecars[n], source.path / n), into)
    return "webdataset"


def digest(path: Path) -> str:
    """Of its names and captions. The pictures are the store's concern, and most of the file."""
    members, sidecars = _scan(path)
    return hashlib.sha256(ascii([(n, sidecars.get(n)) for n in members]).encode()).hexdigest()


def _scan(path: Path) -> tuple[dict[str, Member], dict[str, bytes]]:
    return tars.scan(path, lambda n: is_image_name(n) or _SIDECAR.fullmatch(n), _SIDECAR.fullmatch)
