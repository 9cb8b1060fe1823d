"""A network's weights: reading them, and what identifies them."""

import functools
import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from extract.base.errors import ExtractError
from extract.base.paths import cache_folder, sha256_of, stamp_of
from extract.base.progress import activity
from extract.networks.inference import seeded_initialisation

INDEX_SUFFIX = ".index.json"  # of the file that says which shard has each tensor
# A view is known by the digest of the published file, even if only its vision tower was fetched.
SIGLIP_WHOLE = "sha256:612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b"
SIGLIP_PART = "sha256:0b0360d12742a5289eb89f6722957b10e51f822f7e268794fbabe94fc5728d87"
_LARGE_BYTES = 200e6
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Weights:
    path: Path | None  # None for seeded random weights
    digest: str
    revision: str = ""  # the commit, of weights from the hub

    @classmethod
    def named(cls, name: str | Path) -> "Weights":
        """A file, or "random"."""
        if name == "random":
            return cls(None, "random")
        if not (path := Path(name).expanduser().absolute()).is_file():
            raise ExtractError(f"{path}: no such weights file")
        if shards := [cls.named(shard).digest for shard in shards_of(path)]:
            return cls(path, f"sha256:{hashlib.sha256(' '.join(shards).encode()).hexdigest()}")
        digest = _digest(path, stamp_of(path.stat()))
        return cls(path, SIGLIP_WHOLE if digest == SIGLIP_PART else digest)

    @property
    def files(self) -> list[Path]:
        return [self.path, *shards_of(self.path)] if self.path else []

    def provenance(self, setting: str) -> dict[str, str]:
        """What finds them again from another folder, given the setting that found them now."""
        if self.revision:
            return {"weights": setting, "revision": self.revision}
        return {"weights": str(self.path) if setting and self.path else setting}


def shards_of(path: Path) -> list[Path]:
    """The files beside it that an index names. Any other file has none."""
    if not path.name.endswith(INDEX_SUFFIX):
        return []
    try:
        names = json.loads(path.read_bytes())["weight_map"].values()
        shards = sorted({path.with_name(name) for name in names})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ExtractError(f"{path}: not an index of shards ({error!r})") from error
    return [shard for shard in shards if not shard.name.endswith(INDEX_SUFFIX)]


def read_state_dict(path: Path) -> Tensors:
    """Read a safetensors or torch file without running any code from it."""
    if shards := shards_of(path):
        return {key: tensor for shard in shards for key, tensor in read_state_dict(shard).items()}
    with suppress(SafetensorError):
        return load_file(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # On a damaged file, torch raises whatever it trips over.
        raise ExtractError(
            f"{path}: damaged or cut short, or not a safetensors or plain torch weights file"
        ) from error
    return as_state_dict(state, path)


def as_state_dict(saved: object, path: Path) -> Tensors:
    """The tensors or arrays that a checkpoint holds."""
    state = saved.get("state_dict", saved.get("model", saved)) if isinstance(saved, dict) else saved
    if isinstance(state, dict) and all(isinstance(v, _ARRAYS) for v in state.values()):
        return {
            k: v if torch.is_tensor(v) else torch.tensor(v.astype("f4")) for k, v in state.items()
        }
    raise ExtractError(f"{path}: holds no state dict")


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained(
    model_type: Any, config: Any, weights: Weights, name: str, *, part: bool = False, **options: Any
) -> Any:
    """A network of transformers. With `part`, the file may hold more, such as a text tower."""
    if weights.path is None:
        with seeded_initialisation():
            return model_type(config, **options).float().eval()
    network, report = model_type.from_pretrained(
        None,
        config=config,
        state_dict=read_state_dict(weights.path),
        dtype="float32",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    unexpected = [key for key in report["unexpected_keys"] if "num_batches_tracked" not in key]
    unfit = [*report["missing_keys"], *report["mismatched_keys"], *([] if part else unexpected)]
    if unfit:
        raise ExtractError(f"{weights.path}: not weights of {name}: {unfit[0]} differs")
    return network.eval()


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
