"""WebDataset's tar files, read in one pass that keeps no image."""

import hashlib
import tarfile
from pathlib import Path

from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes.sidecars import SIDECAR, read_samples
from captioner.data.caption_files.source import Source
from extract.archives import Member, tars
from extract.base.paths import is_image_name
from extract.base.text_files import decode_bytes


def recognises(source: Source) -> bool:
    if source.head.startswith(b"\x1f\x8b"):
        try:
            return tarfile.is_tarfile(source.path)
        except EOFError:
            return True  # to be called damaged
    is_tar = source.head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in source.head[:257]
    return is_tar or source.head == bytes(tarfile.BLOCKSIZE)  # one that is empty


def read(source: Source, into: Collector) -> str:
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
    return tars.scan(path, lambda n: is_image_name(n) or SIDECAR.fullmatch(n), SIDECAR.fullmatch)
