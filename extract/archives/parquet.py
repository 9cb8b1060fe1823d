"""Parquet files with a column of pictures: bytes, or the hub's `{"bytes": ..., "path": ...}`."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from extract.archives.members import Archive, ArchiveError, Member, digest_of_bytes, member_name
from extract.base.progress import counted

_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20
_PICTURE_HEADING = re.compile(
    r"(image|img|photo|picture)s?(_?(bytes|data))?|jpe?g|png|webp|bytes|content", re.IGNORECASE
)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The `ParquetFile`, which reads a page at a time."""
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise ArchiveError(f"{path}: needs the 'parquet' extra, or: pip install pyarrow") from error
    with _explained(path), ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield file


def rows(file: Any, columns: list[str], **options: Any) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False, **options):
        yield from batch.to_pylist()


def is_binary(leaf: Any) -> bool:
    return bool(leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE")


def picture_columns(file: Any) -> list[str]:
    """Those with the usual headings, or else all that have the hub's form."""
    paths = [
        leaf.path for at, leaf in enumerate(file.schema) if is_binary(leaf) and _is_filled(file, at)
    ]
    names = file.schema_arrow.names
    binary = [n for n in names if any(p == n or p.startswith(f"{n}.") for p in paths)]
    return list(filter(_PICTURE_HEADING.fullmatch, binary)) or [
        n for n in binary if any(p.startswith(f"{n}.") and p.endswith(".bytes") for p in paths)
    ]


def scan(path: Path) -> list[Member | None]:
    """Each row's picture, if it has one. Rows that repeat a picture share their member.

    It is named by its path, unless it has none or shares it with another picture.
    """
    archive = Archive.at(path)
    found: list[Member | None] = []
    first: dict[tuple[str, str], Member] = {}
    with opened(path) as file:
        if not (column := _picture_column(file, path)):
            failed = any(is_binary(c) and _PICTURE_HEADING.fullmatch(c.path) for c in file.schema)
            return [None] * file.metadata.num_rows if failed else []  # downloads, all of them
        task, total = f"Reading {path.name}", file.metadata.num_rows
        for at, row in enumerate(counted(rows(file, [column]), task, total, "rows")):
            data, name = _picture(row[column], path, at)
            if data is None:
                found.append(None)
                continue
            digest = digest_of_bytes(data)
            member = Member(archive, name, at, len(data), digest)
            found.append(first.setdefault((name, digest), member))
    uses = Counter(name for name, _ in first)
    return [m if not m or (m.name and uses[m.name] == 1) else _named_by_row(m) for m in found]


@contextmanager
def cursor(path: Path) -> Iterator[Callable[[Member], bytes]]:
    """What reads a member. Going back means reading a row group from its start."""
    coming: Iterator[dict[str, Any]] = iter(())
    ahead = range(0)  # the numbers of those rows

    def read(member: Member) -> bytes:
        nonlocal coming, ahead
        with _explained(path):
            if member.position not in ahead:
                group = bisect_right(starts, member.position) - 1
                coming = rows(file, [column], row_groups=[group])
                ahead = range(*starts[group : group + 2])
            row = next(islice(coming, member.position - ahead.start, None))
        ahead = range(member.position + 1, ahead.stop)
        return _picture(row[column], path, member.position)[0] or b""

    with opened(path) as file:
        column = _picture_column(file, path) or ""
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        starts = [0, *accumulate(group.num_rows for group in groups)]
        yield read


def _is_filled(file: Any, leaf: int) -> bool:
    """The hub writes paths alone, and no bytes, for pictures that it leaves outside."""
    chunks = (file.metadata.row_group(n).column(leaf) for n in range(file.num_row_groups))
    return any(not c.statistics or c.statistics.null_count != c.num_values for c in chunks)


def _picture_column(file: Any, path: Path) -> str | None:
    columns = picture_columns(file)
    if len(columns) > 1:
        listed = " and ".join(map(repr, columns))
        raise ArchiveError(f"{path}: {listed} could be the pictures; keep one, or call it 'image'")
    return columns[0] if columns else None


def _picture(cell: Any, path: Path, row: int) -> tuple[bytes | None, str]:
    """Its bytes and its name, either of which it may lack."""
    cell = _only(cell, path, row)
    if not isinstance(cell, dict):
        cell = {"bytes": cell}
    data, name = (_only(cell.get(field), path, row) for field in ("bytes", "path"))
    # The hub writes a file that came out of an archive as zip://a.jpg::/where/it/was.zip.
    name = str(name or "").partition("::")[0].rpartition("://")[2]
    return data if data and isinstance(data, bytes) else None, member_name(name.strip())


def _only(cell: Any, path: Path, row: int) -> Any:
    """What a list, or a list of lists, holds."""
    if not isinstance(cell, list):
        return cell
    if len(held := list(filter(None, (_only(item, path, row) for item in cell)))) > 1:
        raise ArchiveError(f"{path}, row {row + 1}: {len(held)} pictures, where one is read")
    return held[0] if held else None


def _named_by_row(member: Member) -> Member:
    """With some of its digest, so that the name never means another picture once rows move."""
    return member._replace(name=f"row-{member.position + 1}-{member.digest!s:.12}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())
        raise ArchiveError(f"{path}: the Parquet file is damaged ({cause})") from error
