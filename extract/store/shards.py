"""A view's shards. Each is an LMDB file of records, followed by a trailer that LMDB ignores.

LMDB writes it, and can read it. We read it with plain file reads, since LMDB maps a whole file:
damage there is a bus error, and a large store passes a cluster's limit on address space. A read
holds neither a lock nor the GIL, and keeps no file open.
"""

import json
import mmap
import os
import re
import struct
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import lmdb

from extract.base.errors import StoreError
from extract.base.files import atomic_path, atomic_write, naming_errors
from extract.base.formats import Format
from extract.base.paths import stamp_of
from extract.store.records import Entry, Origin, ViewRecord, decode, features_offset

_SHARD_NAME = re.compile(r"\d{6}-\d{6}\.lmdb")  # its generation, and its number in that
_LEDGER_NAME = "ledger.txt"
_MAGIC = b"CAPSHARD"
_HEADER_ROOM = 1024  # more than the usual header of a record
_FOOTER = struct.Struct("<QI8s")  # the trailer's length, its CRC-32, the magic

# LMDB 0.9's pages. A leaf's header is followed by the offsets of its nodes, and a node by its key
# and then its value, or else the number of the first in a run of overflow pages that hold it.
_PAGE_HEADER = struct.Struct("<10xHI")  # flags; a run's length, or the end of a leaf's offsets
_NODE_HEADER = struct.Struct("<IHH")  # the value's length, flags, the key's length
_LEAF_PAGE, _OVERFLOW_PAGE, _OVERFLOW_NODE = 0x02, 0x04, 0x01

Encoded = tuple[ViewRecord, bytes]
Spans = dict[str, tuple[int, int]]  # by key: the offset and the length of the record's bytes
_SPANS_LOCK = threading.Lock()
_SPANS: dict[Path, tuple[int, Spans]] = {}  # with the stamp of the file that has them

# Version 1 has a file's time in the place of its stamp. No file has that stamp, so each is read.
_SHARD = Format("shard", [lambda trailer: trailer], error=StoreError)


class DamagedShardError(StoreError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.cause}; `verify --repair` sets the damage aside"


class RecordGoneError(StoreError):
    """A reader asks for a record that has been superseded and reclaimed, or set aside, since."""

    def __str__(self) -> str:
        store, key = self.args
        return f"{store}: {key} has changed since the store was opened; start again"


def generation_of(shard: str) -> int:
    return int(Path(shard).name.partition("-")[0])


def list_shards(store: Path, view: str) -> list[str]:
    """The view's shards, oldest first: those on disk, and those that ought to be."""
    on_disk = (path.name for path in (store / view).glob("*.lmdb"))
    found = (f"{view}/{name}" for name in filter(_SHARD_NAME.fullmatch, on_disk))
    return sorted({*found, *read_ledger(store, view)})


def read_ledger(store: Path, view: str) -> list[str]:
    """The rename commits a shard; the ledger exists only so that its loss is noticed."""
    path = store / view / _LEDGER_NAME
    names = path.read_text("ascii", errors="replace").split() if path.exists() else []
    return sorted({f"{view}/{name}" for name in filter(_SHARD_NAME.fullmatch, names)})


def write_ledger(store: Path, view: str, shards: list[str]) -> None:
    with atomic_write(store / view / _LEDGER_NAME) as file:
        file.write("".join(f"{Path(shard).name}\n" for shard in shards).encode())


def append_to_ledger(shard: Path) -> None:
    path = shard.with_name(_LEDGER_NAME)
    with naming_errors(path, path), path.open("a") as file:
        file.write(f"{shard.name}\n")
        file.flush()
        os.fsync(file.fileno())


def write_shard(path: Path, records: Iterable[Encoded]) -> int:
    """Write and commit a shard; return how many records it holds. None means no file."""
    # Gathered first, to map no more than they need. A transaction would hold them all anyway.
    index, waiting = [], deque[bytes]()
    for record, data in records:
        index.append([record.key, len(record.features), record.width, record.height, record.origin])
        waiting.append(data)
    if not index:
        return 0
    size = sum(len(data) + 2 * mmap.PAGESIZE for data in waiting) + 64 * mmap.PAGESIZE
    with atomic_path(path) as partial:
        try:
            # lib_version=0 pins LMDB's 0.9 format, which every release of py-lmdb reads.
            with lmdb.open(
                os.fspath(partial),
                map_size=size,
                subdir=False,
                lock=False,
                sync=False,
                lib_version=0,
            ) as database:
                with database.begin(write=True) as transaction:
                    for position in range(len(index)):  # LMDB's keys are too short for some paths.
                        transaction.put(position.to_bytes(4, "big"), waiting.popleft())
                page_size = database.stat()["psize"]
        except lmdb.Error as error:
            cause = str(error).removeprefix(f"{partial}: ")
            hint = "" if isinstance(error, lmdb.MemoryError) else "; full or read-only disk?"
            raise StoreError(f"{path}: cannot write ({cause}){hint}") from error
        _append_trailer(partial, index, page_size)
    return len(index)


def read_entries(store: Path, shard: str) -> list[Entry]:
    with _opened(store / shard) as file:
        index = _read_trailer(file, store / shard)["records"]
    return [
        Entry(key, rows, width, height, origin and Origin(*origin), shard, position)
        for position, (key, rows, width, height, origin) in enumerate(index)
    ]


def read_record(store: Path, entry: Entry) -> Encoded:
    """As it was written."""
    with _located(store, [entry]) as (file, [(offset, length)]):
        data = os.pread(file, length, offset)
    try:
        return decode(data, entry), data
    except ValueError as error:
        cause = f"the record of {entry.key} is damaged ({error})"
        raise DamagedShardError(store / entry.shard, cause) from error


def sample_rows(store: Path, entries: Sequence[Entry], row_bytes: int) -> Iterator[bytes]:
    """The first, middle and last row of features of these records of one shard, unchecked."""
    with _located(store, entries) as (file, spans):
        places = [
            [offset + row * row_bytes for row in (0, entry.rows // 2, entry.rows - 1)]
            for entry, (offset, _) in zip(entries, spans, strict=True)
        ]
        # Cold storage then fetches them all at once. Threads would spend more on taking turns.
        if sys.platform == "linux":
            for place in chain.from_iterable(places):
                os.posix_fadvise(file, place, _HEADER_ROOM + row_bytes, os.POSIX_FADV_WILLNEED)
        for rows in places:
            header = features_offset(os.pread(file, 8, rows[0]))
            yield b"".join([os.pread(file, row_bytes, header + place) for place in rows])


@contextmanager
def _located(store: Path, entries: Sequence[Entry]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """The records' open shard, and their spans. By key, since compaction changes positions."""
    with _opened(path := _path_of(store, entries[0].shard)) as file:
        stamp = stamp_of(os.fstat(file))
        with _SPANS_LOCK:  # or a batch's readers would all parse a new shard, in turns
            known, spans = _SPANS.get(path, (0, {}))
            if known != stamp:
                spans = _read_spans(file, path)
                _SPANS[path] = stamp, spans
        if gone := [entry for entry in entries if entry.key not in spans]:
            raise RecordGoneError(store, gone[0].key)
        yield file, [spans[entry.key] for entry in entries]


@lru_cache(maxsize=1 << 14)
def _path_of(store: Path, shard: str) -> Path:
    """Joining and hashing a new path would be a seventh of the cost of a cached record."""
    return store / shard


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError as error:
        raise DamagedShardError(path, "the shard is missing") from error
    try:
        yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(file)


def _append_trailer(path: Path, index: list[Any], page_size: int) -> None:
    with path.open("ab+") as file:
        length = file.tell()
        pages, page, crc = [], 0, 0
        while content := os.pread(file.fileno(), page_size, page * page_size):
            flags, run = _PAGE_HEADER.unpack_from(content)
            if flags & _OVERFLOW_PAGE:  # a record's bytes, which carry their own checksum
                page += run
            else:
                crc = zlib.crc32(content, crc)
                pages.append(page)
                page += 1
        tree = {"page_size": page_size, "pages": pages, "crc": crc}
        trailer = json.dumps(
            {"version": _SHARD.version, "length": length, "tree": tree, "records": index}
        ).encode()
        file.write(trailer + _FOOTER.pack(len(trailer), zlib.crc32(trailer), _MAGIC))


def _read_trailer(file: int, path: Path) -> dict[str, Any]:
    end = os.fstat(file).st_size - _FOOTER.size
    footer = os.pread(file, _FOOTER.size, max(end, 0))
    length, crc, magic = _FOOTER.unpack(footer.ljust(_FOOTER.size))
    if magic != _MAGIC or length > end:
        raise DamagedShardError(path, "the shard is truncated")
    data = os.pread(file, length, end - length)
    if not data or zlib.crc32(data) != crc:  # Zeros would vouch for nothing at all.
        raise DamagedShardError(path, "the shard's index fails its checksum")
    trailer = json.loads(data)
    trailer = _SHARD.upgraded(trailer, trailer["version"], path)
    if trailer["length"] != end - length:
        raise DamagedShardError(path, "the shard has lost or gained bytes")
    return trailer


def _read_spans(file: int, path: Path) -> Spans:
    """One transaction wrote the shard, so every leaf in it is current."""
    trailer = _read_trailer(file, path)
    numbers, page_size = trailer["tree"]["pages"], trailer["tree"]["page_size"]
    pages = [os.pread(file, page_size, number * page_size) for number in numbers]
    if zlib.crc32(b"".join(pages)) != trailer["tree"]["crc"]:
        raise DamagedShardError(path, "the shard's structure fails its checksum")
    spans = {}
    for number, page in zip(numbers, pages, strict=True):
        flags, bounds = _PAGE_HEADER.unpack_from(page)
        if not flags & _LEAF_PAGE:
            continue
        for (node,) in struct.iter_unpack("<H", page[_PAGE_HEADER.size : bounds & 0xFFFF]):
            length, flags, key_length = _NODE_HEADER.unpack_from(page, node)
            value = node + _NODE_HEADER.size + key_length
            offset = number * page_size + value
            if flags & _OVERFLOW_NODE:
                offset = struct.unpack_from("<Q", page, value)[0] * page_size + _PAGE_HEADER.size
            spans[int.from_bytes(page[value - key_length : value], "big")] = offset, length
    return {key: spans[position] for position, (key, *_) in enumerate(trailer["records"])}
