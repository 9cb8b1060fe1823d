"""A whole model of the transformers library, by name. No code that comes with it is ever run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from extract.base.errors import ExtractError
from extract.base.memory import OutOfMemoryError
from extract.base.progress import activity
from extract.networks.hub import Repository
from extract.networks.weights import Weights, quiet_transformers

_DESCRIPTIONS = ("*.json", "*.jinja", "*.model", "vocab.txt", "merges.txt")


@dataclass(frozen=True)
class Pretrained(Repository):
    @classmethod
    def named(cls, name: str) -> "Pretrained":
        """A folder, OWNER/NAME, or OWNER/NAME@REVISION."""
        place, _, revision = name.partition("@")
        return cls.at(name, "") if Path(name).expanduser().is_dir() else cls.at(place, revision)

    @classmethod
    def pinned(cls, name: str, version: str) -> str:
        """A name for just the model that had this `version`."""
        if not Path(name).is_absolute():
            return f"{name.partition('@')[0]}@{version}"
        if cls.named(name).version() != version:
            raise ExtractError(f"{name}: has changed since the run began; restore that model")
        return name

    def version(self) -> str:
        """The hub's commit, or a digest of a folder's model."""
        digests = (Weights.named(file).digest for file in self.files()) if not self.revision else ()
        return self.revision or hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def files(self) -> list[Path]:
        """Its weights, configuration, tokenizer and chat template."""
        weights = self.weights().files
        return sorted(
            {*weights, *(p for kind in _DESCRIPTIONS for p in weights[0].parent.glob(kind))}
        )

    def open(self, kind: str, **options: Any) -> Any:
        """What one of transformers' classes makes of it, such as `AutoTokenizer`."""
        with self.explaining("transformers cannot load it"):
            return getattr(quiet_transformers(), kind).from_pretrained(
                self.place, revision=self.revision or None, trust_remote_code=False, **options
            )

    def network(self, kind: str, dtype: torch.dtype | None = None) -> Any:
        """On the CPU, with every weight from its files. By default they keep their type."""
        size = sum(file.stat().st_size for file in self.weights().files)
        stored = self.open("AutoConfig").dtype or torch.float32
        if dtype not in (None, stored):  # Otherwise the files are only mapped.
            self._check_memory(size * dtype.itemsize / stored.itemsize)
        with activity(f"Loading {self.place}"):
            # A configuration could name attention kernels, which are code from the hub.
            options = {"attn_implementation": None, "output_loading_info": True}
            network, report = self.open(kind, dtype=dtype or "auto", **options)
        if missing := report["missing_keys"]:
            raise ExtractError(
                f"{self.place}: lacks {min(missing)}, a weight of {type(network).__name__}; "
                "name a copy that was saved for that class of transformers"
            )
        return network.eval()

    def _check_memory(self, needed: float) -> None:
        """Beforehand, since the system would end the process without a word."""
        if needed > (free := psutil.virtual_memory().available):
            raise OutOfMemoryError(
                f"{self.place}: needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
                "free; name a smaller model, or use a lower precision or fewer workers"
            )
