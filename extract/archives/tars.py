"""Tar files. A plain one is listed from its headers; a gzipped one has to be read through."""

import hashlib
import io
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from extract.archives.members import Archive, ArchiveError, Member, member_name

_LARGEST_KEPT = 1 << 24


def scan(
    path: Path, wanted: Callable[[str], object], keep: Callable[[str], object] | None = None
) -> tuple[dict[str, Member], dict[str, bytes]]:
    """The files that are `wanted`, and the contents of those to `keep`. Hidden names are left."""
    archive = Archive.at(path)
    members: dict[str, Member] = {}
    contents: dict[str, bytes] = {}
    links: dict[str, str] = {}
    with _explained(path), tarfile.open(path) as tar:
        stream: Any = tar.fileobj
        compressed = not isinstance(stream, io.BufferedReader)
        for entry in tar:
            name = member_name(entry.name)
            if entry.isdir() or "/." in f"/{name}" or not wanted(name):
                continue
            if name in members or name in links:
                raise ArchiveError(f"{path}: holds {name} twice")
            if entry.islnk() or entry.issym():
                start = posixpath.dirname(name) if entry.issym() else ""
                links[name] = member_name(posixpath.normpath(posixpath.join(start, entry.linkname)))
                continue
            if not entry.isreg() or entry.issparse():
                raise ArchiveError(f"{path}: {name} is not a regular file")
            file: Any = tar.extractfile(entry)
            digest = None
            if keep and keep(name):
                if entry.size > _LARGEST_KEPT:
                    raise ArchiveError(f"{path}: {name} is too large for a caption")
                contents[name] = file.read()
            elif compressed and not keep:  # or asking later would decompress all before it again
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            members[name] = Member(archive, name, entry.offset_data, entry.size, digest)
        # tarfile takes a damaged or missing header for the end of the archive.
        stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off after {len(members):,} files")
        while rest := stream.read(1 << 20):  # to the end, where gzip checks its sum
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"data follows its end, after {len(members):,} files")
    for name, target in links.items():
        if target not in members or (keep and keep(name) and target not in contents):
            raise ArchiveError(f"{path}: {name} is a link to {target}; pack it with tar -h")
        members[name] = members[target]._replace(name=name)
        if target in contents:
            contents[name] = contents[target]
    return members, contents


@contextmanager
def cursor(path: Path) -> Iterator[Callable[[Member], bytes]]:
    """What reads a member. Going back in a gzipped tar means decompressing it from the start."""

    def read(member: Member) -> bytes:
        with _explained(path):
            stream.seek(member.position)
            return stream.read(member.size)

    with _explained(path), tarfile.open(path) as tar:
        stream: Any = tar.fileobj
        yield read


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        if cause := getattr(error, "strerror", None):
            raise ArchiveError(f"{path}: {cause}") from error
        cause = "it is no tar file" if "\n" in str(error) else error  # a line for each format tried
        raise ArchiveError(f"{path}: the archive is damaged ({cause})") from error
