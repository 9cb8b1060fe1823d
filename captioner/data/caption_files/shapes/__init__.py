"""A reader for each shape of file. The first that recognises a file reads it."""

from pathlib import Path

from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes import (
    json_records,
    keyed_lines,
    parquet,
    tables,
    webdataset,
    workbook,
)
from captioner.data.caption_files.source import Reader, Source

READERS: tuple[Reader, ...] = (
    *(parquet, workbook, webdataset),  # told by their first bytes
    *(json_records, keyed_lines, tables),  # text
)


def reader_of(source: Source) -> Reader:
    return next(reader for reader in READERS if reader.recognises(source))


def read_file(path: Path, into: Collector) -> str:
    source = Source(path)
    return reader_of(source).read(source, into)
