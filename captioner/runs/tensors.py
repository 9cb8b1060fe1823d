"""Safetensors files with a JSON note and a checksum. The note alone is read without torch."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from extract.base.errors import CaptionerError
from extract.base.files import atomic_write

if TYPE_CHECKING:
    from torch import Tensor

_NOTE_KEY = "captioner"


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], note: Mapping[str, Any]) -> None:
    from safetensors.torch import save

    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    metadata = {_NOTE_KEY: json.dumps({**note, "crc": _checksum(plain)})}
    with atomic_write(path) as file:
        file.write(save(plain, metadata))


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    with _open(path, "pt") as (file, note):
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        if note.pop("crc") != _checksum(tensors):
            raise ValueError("it fails its checksum")
    return tensors, note


def _checksum(tensors: Mapping[str, "Tensor"]) -> int:
    import torch

    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def read_note(path: Path) -> dict[str, Any]:
    with _open(path, "numpy") as (_, note):
        return note


@contextmanager
def _open(path: Path, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file and its note."""
    try:
        with safe_open(path, framework) as file:
            yield file, json.loads(file.metadata()[_NOTE_KEY])
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CaptionerError(f"{path}: damaged ({error}); restore it from a copy") from error
