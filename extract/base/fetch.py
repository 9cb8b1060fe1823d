"""Downloads that resume after an interruption and never leave half a file under its name."""

import hashlib
import os
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import requests

from extract.base.errors import ExtractError
from extract.base.files import naming_errors
from extract.base.locks import locked
from extract.base.progress import activity, counting

TIMEOUT_SECONDS = 60
ATTEMPTS = 5  # connections a call may use, as long as each brings more of the file
_BLOCK_BYTES = 1 << 16


class Splice(NamedTuple):
    """Bytes to keep in place of the file's first ones, which are not downloaded."""

    head: bytes = b""
    skipped: int = 0


_WHOLE = Splice()


def fetch(url: str, destination: Path, splice: Splice = _WHOLE, /, **digests: str) -> Path:
    """Download `url` to `destination`, unless that exists, and check its `md5` or the like.

    Bytes collect in `<destination>.part`, from which a later call carries on.
    """
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        with locked(_beside(destination, ".lock"), destination, wait=True):
            if not destination.exists():  # Another process may have finished meanwhile.
                with naming_errors(destination, _beside(destination, ".part")):
                    _download(url, destination, splice, digests)
    elif fault := _wrong_digest(destination, digests):
        raise ExtractError(f"{destination}: {fault}; delete it to download it again")
    return destination


def _download(url: str, destination: Path, splice: Splice, digests: dict[str, str]) -> None:
    part, version = _beside(destination, ".part"), _beside(destination, ".part.version")
    if splice.skipped and (_size(part) < len(splice.head) or _version(version)[0] != url):
        part.write_bytes(splice.head)  # So it is a download that has begun.
        version.write_text(url)
    for attempt in range(1, ATTEMPTS + 1):
        size_before = _size(part)
        try:
            _receive(url, part, version, destination.name, splice.skipped - len(splice.head))
            break
        except requests.RequestException as error:
            if attempt == ATTEMPTS or _size(part) <= size_before:
                advice = "; run again to resume" if _size(part) else ""
                raise ExtractError(f"{url}: download failed ({_cause(error)}){advice}") from error
    version.unlink(missing_ok=True)
    if fault := _wrong_digest(part, digests):
        part.unlink()
        raise ExtractError(f"{url}: {fault}; the download was discarded")
    part.replace(destination)


def _receive(url: str, part: Path, version: Path, label: str, shift: int = 0) -> None:
    """Bring `part` up to date over one connection. `version` says whose beginning it holds."""
    known_url, _, validator = _version(version)
    offset = _size(part) + shift if known_url == url else 0
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if validator:
            headers["If-Range"] = validator  # A file that has changed is then sent whole.
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        content_range = response.headers.get("Content-Range", "")
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if content_range != f"bytes */{offset}":
                part.unlink()
                _receive(url, part, version, label)
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT and not shift:
            part.write_bytes(b"")
            version.write_text(f"{url}\n{_validator(response)}")
        elif not content_range.startswith(f"bytes {offset}-"):
            raise ExtractError(f"{url}: asked for byte {offset} on, but got {content_range!r}")
        length = response.headers.get("Content-Length", "")
        total = _size(part) + int(length) if length.isdigit() else None
        progress = counting(f"Downloading {label}", total, "bytes", done=_size(part))
        with progress as task, part.open("ab") as file:
            for block in response.iter_content(_BLOCK_BYTES):
                file.write(block)
                task.advance(len(block))
            file.flush()
            os.fsync(file.fileno())


def _version(path: Path) -> tuple[str, str, str]:
    return (path.read_text() if path.exists() else "").partition("\n")


def _validator(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "")
    is_strong = tag and not tag.startswith("W/")
    return tag if is_strong else response.headers.get("Last-Modified", "")


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection broke"
    return type(error).__name__


def _wrong_digest(path: Path, digests: dict[str, str]) -> str | None:
    for name, expected in digests.items():
        with activity(f"Checking {path.name}"), path.open("rb") as file:
            found = hashlib.file_digest(file, name).hexdigest()
        if found != expected.lower():
            return f"its {name} is {found}, not the expected {expected}"
    return None


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
