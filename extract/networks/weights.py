"""Where a network's weights are, and what identifies them."""

import functools
import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from extract.base.errors import ExtractError
from extract.base.paths import cache_folder, sha256_of, stamp_of
from extract.base.progress import activity
from extract.settings import RANDOM_WEIGHTS

WEIGHTS_NAME = "model.safetensors"
_LARGE_BYTES = 200e6

# The weights' digest is part of a view's identity, so an upstream commit must not change them.
# Any other repository is pinned, in the store and in its runs, at the revision first used.
_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}


@dataclass(frozen=True)
class Weights:
    path: Path | None  # None for seeded random weights
    digest: str
    revision: str = ""  # the commit, of weights from the hub

    @classmethod
    def named(cls, setting: str) -> "Weights":
        """The weights that a non-empty `weights` setting asks for."""
        if setting == RANDOM_WEIGHTS:
            return cls(None, RANDOM_WEIGHTS)
        return cls.from_file(Path(setting).expanduser())

    @classmethod
    def from_file(cls, path: Path) -> "Weights":
        if not path.is_file():
            raise ExtractError(f"{path}: no such weights file")
        return cls(path.absolute(), _digest(path.absolute(), stamp_of(path.stat())))

    @classmethod
    def from_hub(cls, repository: str, revision: str = "", name: str = WEIGHTS_NAME) -> "Weights":
        """A model's published weights."""
        path = hub_file(repository, name, revision, "pass it as the view's `weights` setting")
        return cls(path, cls.from_file(path).digest, revision_of(path))

    def provenance(self, setting: str) -> dict[str, str]:
        """What finds them again from another folder, given the setting that found them now."""
        if self.revision:
            return {"weights": setting, "revision": self.revision}
        return {"weights": str(self.path) if setting and self.path else setting}


def hub_file(repository: str, name: str, revision: str, remedy: str) -> Path:
    """A cached copy is used without asking the network."""
    from huggingface_hub import hf_hub_download

    commit = revision or _REVISIONS.get(repository)
    try:
        if not (path := cached_hub_file(repository, name, revision)):
            with activity(f"Downloading {repository}"):
                path = hf_hub_download(repository, name, revision=commit)
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise ExtractError(
            f"could not download {name} from huggingface.co/{repository} "
            f"({type(error).__name__}); check the name, or get it elsewhere and {remedy}"
        ) from error
    return Path(path)


def cached_hub_file(repository: str, name: str = WEIGHTS_NAME, revision: str = "") -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name, revision=revision or _REVISIONS.get(repository))
    return path if isinstance(path, str) else None


def revision_of(cached_file: Path) -> str:
    return cached_file.parent.name  # The hub's cache keeps snapshots/COMMIT/NAME.


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """Read a safetensors or torch file without running any code from it."""
    try:
        return load_file(path)
    except SafetensorError:
        pass
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # On a damaged file, torch raises whatever it trips over.
        raise ExtractError(
            f"{path}: damaged or cut short, or not a safetensors or plain torch weights file"
        ) from error
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model", state))
    if not isinstance(state, dict) or not all(torch.is_tensor(v) for v in state.values()):
        raise ExtractError(f"{path}: holds no state dict")
    return state


@functools.lru_cache(maxsize=16)
def _digest(path: Path, stamp: int) -> str:
    """A large file's is kept on disk, since reading it takes longer than captioning an image."""
    kept = cache_folder() / "digests-1" / hashlib.sha256(ascii((path, stamp)).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest := kept.read_text("ascii")):
            return digest
    with activity(f"Checking {path.name}"):
        digest = f"sha256:{sha256_of(path)}"
    if path.stat().st_size >= _LARGE_BYTES:
        with suppress(OSError):  # A cache that cannot be written only costs time.
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(digest, "ascii")
    return digest
