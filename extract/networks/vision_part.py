"""The default SigLIP without its text tower, which is three quarters of its weights' file.

The vision tower is the end of that file. Behind a header of its own, it is a safetensors file.
"""

import json
import shutil
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from extract.networks.hub import Repository
from extract.networks.weights import SIGLIP_PART, SIGLIP_WHOLE, Weights

SOURCE = Repository("google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2")
_NAME = "model.safetensors"
_HEADER, _TEXT_TOWER = 49_024, 1_129_214_984  # bytes


def cached_path() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = "--".join(["models", *SOURCE.place.split("/")])  # It goes where the rest does.
    return Path(HF_HUB_CACHE, repository, f"vision-{SOURCE.revision}", _NAME)


def vision_weights(repository: Repository) -> Weights:
    """Those of any repository. Only of that one is less than the whole file fetched."""
    if repository == SOURCE and (cached_path().exists() or _download()):
        return replace(Weights.named(cached_path()), revision=SOURCE.revision)
    return repository.weights()


def copy_vision_weights(weights: Weights, folder: Path) -> None:
    for file in weights.files:
        with file.open("rb") as source, (folder / file.name).open("wb") as copy:
            if weights.digest == SIGLIP_WHOLE and file.stat().st_size > _TEXT_TOWER:
                copy.write(_own_header(source.read(_HEADER)))
                source.seek(_HEADER + _TEXT_TOWER)
            shutil.copyfileobj(source, copy)


def _download() -> bool:
    """Unless the whole file is here already, or a part of it cannot be had."""
    from huggingface_hub import constants, hf_hub_url

    if SOURCE.has_cached_weights() or constants.HF_HUB_OFFLINE:
        return False
    import requests

    from extract.base.fetch import TIMEOUT_SECONDS, Splice, fetch

    url = hf_hub_url(SOURCE.place, _NAME, revision=SOURCE.revision)
    try:
        first = {"Range": f"bytes=0-{_HEADER - 1}", "Accept-Encoding": "identity"}
        with requests.get(url, headers=first, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return False
            splice = Splice(_own_header(response.content), _HEADER + _TEXT_TOWER)
    except (requests.RequestException, ValueError):
        return False  # The hub's own client may get through, and else says what to do.
    fetch(url, cached_path(), splice, sha256=SIGLIP_PART.removeprefix("sha256:"))
    return True


def _own_header(whole: bytes) -> bytes:
    """A header is its length in eight bytes, and then JSON that says where each tensor lies."""
    tensors = {
        name: its | {"data_offsets": [offset - _TEXT_TOWER for offset in its["data_offsets"]]}
        for name, its in json.loads(whole[8:]).items()
        if name.startswith("vision_model.")
    }
    text = json.dumps(tensors).encode()
    text += b" " * (-len(text) % 64)
    return len(text).to_bytes(8, "little") + text
